// Needs `jupyter-builder`, which comes with JupyterLab, on the PATH.
import { execSync } from 'node:child_process';
import { rmSync } from 'node:fs';
import { join } from 'node:path';

import { EXTENSION, PROJECT, stamped } from './outputs.mjs';

await stamped(EXTENSION, () => {
  rmSync(join(PROJECT, 'lib'), { recursive: true, force: true });
  for (const command of ['tsc -p tsconfig.extension.json', 'jupyter-builder build .']) {
    execSync(command, { cwd: PROJECT, stdio: 'inherit' });
  }
});
