import js from '@eslint/js';
import globals from 'globals';
import typescript from 'typescript-eslint';

const MARKUP = 'Names and values are text: use textContent or a React child.';

export default typescript.config(
  { ignores: ['lib', 'node_modules'] },
  js.configs.recommended,
  typescript.configs.recommended,
  { files: ['**/*.mjs'], languageOptions: { globals: globals.node } },
  {
    rules: {
      eqeqeq: ['error', 'smart'],
      'no-restricted-properties': [
        'error',
        ...['innerHTML', 'outerHTML', 'insertAdjacentHTML'].map(property => ({
          property,
          message: MARKUP
        }))
      ],
      'no-restricted-syntax': [
        'error',
        { selector: 'JSXAttribute[name.name="dangerouslySetInnerHTML"]', message: MARKUP }
      ]
    }
  }
);
