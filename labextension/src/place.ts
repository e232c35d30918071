/** Which lab a notebook uses, told from its cells so that no kernel is needed. */
import { type ICodeCellModel, isCodeCellModel } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';

import type { Overview, Place } from './api';

const OPEN = /^[ \t]*(?:\w+[ \t]*=[ \t]*)?%td_open[ \t]+(?:"([^"\n]*)"|'([^'\n]*)'|([^\s#-]\S*))/gm;
const ANY_MAGIC = /^[ \t]*%%?td_/m;

function openedBy(cell: ICodeCellModel): string | undefined {
  const last = [...cell.sharedModel.getSource().matchAll(OPEN)].at(-1);
  return last && (last[1] ?? last[2] ?? last[3]);
}

/** The `%td_open` that ran last, or else one that stands before every other use of a lab. */
function openingCell(notebook: NotebookPanel): ICodeCellModel | undefined {
  const using = [...(notebook.model?.cells ?? [])]
    .filter(isCodeCellModel)
    .filter(cell => ANY_MAGIC.test(cell.sharedModel.getSource()));
  const opening = using.filter(cell => openedBy(cell) !== undefined);
  const order = (cell: ICodeCellModel) =>
    cell.executionState === 'running' ? Number.MAX_SAFE_INTEGER : (cell.executionCount ?? 0);
  const latest = opening.filter(order).sort((a, b) => order(a) - order(b));
  return latest.at(-1) ?? opening.find(cell => cell === using[0]);
}

export function placeOf(panel: NotebookPanel): Place | Overview {
  const notebook = panel.context.localPath;
  const cell = openingCell(panel);
  const opened = cell && openedBy(cell);
  if (opened?.includes('://')) {
    // It is not sent or shown, as an address may hold a token.
    return { state: 'unreachable', message: 'The notebook opens a lab by its address. The sidebar reads only folders.' };
  }
  if (opened?.includes('$')) {
    return {
      state: 'unreachable',
      message: `The notebook opens ${opened}, which only its kernel knows. Write the path itself after %td_open.`
    };
  }
  return { notebook, opened };
}
