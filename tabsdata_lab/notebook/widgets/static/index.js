var o={initialize(){}};export{o as default};
