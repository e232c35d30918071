import "./styles/index.css"; export default {initialize(){}};
