/** The cells that the extension writes. It inserts them and never runs them. */
import type { Notebook } from '@jupyterlab/notebook';

const LOAD = '%load_ext tabsdata_lab';
const LOADS = /^\s*%(?:re)?load_ext\s+tabsdata_lab\b/m;

/** Each template, and the placeholder that is selected, ready to be typed over. */
export const TEMPLATES = {
  publisher: {
    title: 'Publisher',
    placeholder: 'data/orders.csv',
    source:
      '%%td_publisher source="data/orders.csv", tables="orders"\n' +
      'def load_orders(raw):\n' +
      '    return raw'
  },
  transformer: {
    title: 'Transformer',
    placeholder: 'big_orders',
    source:
      '%%td_transformer\n' +
      'def big_orders(orders):  # parameters name the input tables, the function its output\n' +
      '    return orders.filter(pl.col("amount") > 100)'
  },
  subscriber: {
    title: 'Subscriber',
    placeholder: 'big_orders',
    source:
      '%%td_subscriber tables="big_orders", destination="out/big_orders.csv"\n' +
      'def export_big_orders(big_orders):\n' +
      '    return big_orders'
  },
  sql: {
    title: 'SQL',
    placeholder: 'orders',
    source: '%%td_sql\nSELECT * FROM orders LIMIT 100'
  }
};

const identifier = (name: string) => `"${name.replaceAll('"', '""')}"`;

export function rowsCell(reference: string): string {
  return `%%td_sql\nSELECT * FROM ${identifier(reference)} LIMIT 100`;
}

export function valuesCell(table: string, column: string): string {
  return (
    `%%td_sql\nSELECT ${identifier(column)}, count(*)\nFROM ${identifier(table)}\n` +
    'GROUP BY 1\nORDER BY 2 DESC\nLIMIT 100'
  );
}

/** A line magic. A lab may come from anyone, and a line break in a name would start Python. */
export function magicCell(command: string, argument: string | number): string {
  return `%td_${command} ${String(argument).replace(/[^\w/]/g, '_')}`;
}

/** Put a code cell under the active one, or in it if it is empty, and move the cursor there. */
export async function insertCell(notebook: Notebook, source: string, select = ''): Promise<void> {
  const model = notebook.model;
  if (!model) {
    return;
  }
  const active = notebook.activeCell?.model;
  const present = active?.type === 'code' ? active.sharedModel.getSource() : null;
  let index = notebook.activeCellIndex;
  // The second click of a double click finds its cell already there.
  if (present !== source) {
    const loaded = [...model.cells].some(cell => LOADS.test(cell.sharedModel.getSource()));
    const sources = loaded ? [source] : [LOAD, source];
    if (present === '') {
      active?.sharedModel.setSource(sources.shift() ?? '');
    }
    model.sharedModel.insertCells(
      index + 1,
      sources.map(text => ({ cell_type: 'code', source: text, metadata: { trusted: true } }))
    );
    index += sources.length;
  }
  notebook.activeCellIndex = index;
  notebook.deselectAll();
  const cell = notebook.activeCell;
  await notebook.scrollToItem(index).catch(() => undefined); // a later scroll replaces this one
  await cell?.ready;
  const editor = cell?.editor;
  if (editor) {
    const from = select ? source.indexOf(select) : source.length;
    const [start, end] = [from, from + select.length].map(at => editor.getPositionAt(at));
    notebook.mode = 'edit';
    editor.focus();
    if (start && end) {
      editor.setSelection({ start, end });
    }
  }
}
