import { existsSync } from 'node:fs';
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';

import { build } from 'esbuild';

import { PROJECT, stamped, WIDGETS } from './outputs.mjs';

const custom = join(PROJECT, 'widgets/build.mjs');

await stamped(WIDGETS, () =>
  existsSync(custom)
    ? execFileSync(process.execPath, [custom], { cwd: PROJECT, stdio: 'inherit' })
    : build({
        entryPoints: [join(PROJECT, 'widgets/index.ts')],
        outdir: WIDGETS.folder,
        bundle: true,
        format: 'esm',
        minify: true,
        target: 'es2022',
        logLevel: 'info'
      })
);
