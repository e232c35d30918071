import './tree.css';
import './index.css';
