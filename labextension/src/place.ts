/** Which lab a notebook uses, told from its cells so that no kernel is needed. */
import { type ICodeCellModel, isCodeCellModel } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';

import type { Overview, Place } from './api';

const OPEN =
  /^[ \t]*(?:\w+[ \t]*=[ \t]*)?%td_open[ \t]+(?![#-])((?:[^\s'"]|'[^'\n]*'|"[^"\n]*")+)/gm;
const QUOTED = /'([^']*)'|"([^"]*)"/g;
const ANY_MAGIC = /^[ \t]*(?:\w+[ \t]*=[ \t]*)?%%?td_/m;
const MOVE = /^[ \t]*(?:%cd\b|%pushd\b|[^#\n]*\bchdir\()/m;

const sourceOf = (cell: ICodeCellModel) => cell.sharedModel.getSource();

/** The word after a cell's last `%td_open`, as written. */
function wordIn(cell: ICodeCellModel): string | undefined {
  return [...sourceOf(cell).matchAll(OPEN)].at(-1)?.[1];
}

/** The `%td_open` that ran last, or else one that stands before every other use of a lab. */
function openingCell(cells: ICodeCellModel[]): ICodeCellModel | undefined {
  const using = cells.filter(cell => ANY_MAGIC.test(sourceOf(cell)));
  const opening = using.filter(wordIn);
  const order = (cell: ICodeCellModel) =>
    cell.executionState === 'running' ? Number.MAX_SAFE_INTEGER : (cell.executionCount ?? 0);
  const ran = opening.filter(order).sort((a, b) => order(a) - order(b));
  return ran.at(-1) ?? opening.find(cell => cell === using[0]);
}

/** The folder that a cell's output names in its metadata, as `{tabsdata_lab: {path}}`. */
function reportedBy(cell: ICodeCellModel): string | undefined {
  const paths = Array.from({ length: cell.outputs.length }, (_, at) => {
    const { path } = (cell.outputs.get(at).metadata.tabsdata_lab ?? {}) as { path?: unknown };
    return path;
  });
  return paths.findLast(path => typeof path === 'string');
}

/** Whether the folder changes before the lab is opened. Once it is open, it stays the same. */
function movesFirst(cells: ICodeCellModel[], opening?: ICodeCellModel): boolean {
  const before = opening ? cells.slice(0, cells.indexOf(opening) + 1) : cells;
  const code = before.map(sourceOf).join('\n');
  const opens = opening ? [...code.matchAll(OPEN)].at(-1) : ANY_MAGIC.exec(code);
  return MOVE.test(code.slice(0, opens?.index));
}

export function placeOf(panel: NotebookPanel): Place | Overview {
  const notebook = panel.context.localPath;
  const cells = [...(panel.model?.cells ?? [])].filter(isCodeCellModel);
  const cell = openingCell(cells);
  const running = panel.sessionContext.session?.kernel;
  const kernel = movesFirst(cells, cell) ? (running?.id ?? 'none') : undefined;
  const word = cell && wordIn(cell);
  if (!cell || !word) {
    return { notebook, kernel };
  }
  if (word.includes('://') && /[@?#]|tdlab_/.test(word)) {
    // It is not sent or shown, as it may hold a token.
    return unreachable("Give %td_open the server's address alone, and your token to %td_login.");
  }
  if (!word.replace(QUOTED, '').includes('$')) {
    return { notebook, kernel, opened: word.replace(QUOTED, '$1$2') };
  }
  const opened = reportedBy(cell);
  return opened
    ? { notebook, opened }
    : unreachable(
        `The notebook opens ${word}, which only its kernel knows. Write the path itself after %td_open.`
      );
}

function unreachable(message: string): Overview {
  return { state: 'unreachable', message };
}
