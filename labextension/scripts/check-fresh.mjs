import { existsSync, readFileSync } from 'node:fs';

import { EXTENSION, hashOf, stampOf, WIDGETS } from './outputs.mjs';

for (const output of [WIDGETS, EXTENSION]) {
  const stamp = stampOf(output);
  if (!existsSync(stamp) || readFileSync(stamp, 'utf8').trim() !== hashOf(output)) {
    console.error(
      `${output.folder} is stale. Run \`npm run ${output.script}\` and commit the result.`
    );
    process.exitCode = 1;
  }
}
