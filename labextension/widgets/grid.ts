/** A table, a page at a time. Every value arrives as text. */

import type { Link } from './connection';
import { type Child, div, empty, fill, h, icon, iconButton, Region, span } from './dom';
import { counted, number } from './format';

type Text = string | null;
type Cell = Text | [Text, Text];

interface Column {
  name: string;
  type: string;
  numeric: boolean;
  changes?: number | null;
}

export interface Page {
  columns: Column[];
  rows: Cell[][];
  offset: number;
  total: number;
  width: number;
  size: number;
  /** These are only the first rows, of a number that is not known. */
  more?: boolean;
}

export interface Query {
  offset: number;
  sort: [string, boolean][];
  filters: [string, string, string | null][];
}

interface Options {
  sortable?: boolean;
  /** Marks each row in place of its number. */
  sign?: string;
  nothing?: () => HTMLElement;
}

const FILTER_HELP = 'Text to look for, a comparison such as > 100 or = Paris, null, or not null';

export class Grid {
  readonly element: HTMLElement;
  private readonly head = h('thead');
  private readonly body = h('tbody');
  private readonly status = new Region(div('grid-status'));
  private readonly range = span('range');
  private readonly scroller = h(
    'div',
    { class: 'scroller', tabindex: 0 },
    h('table', {}, this.head, this.body)
  );
  private readonly turns: HTMLButtonElement[];
  private readonly typed = new Map<string, string>();
  private sort: Query['sort'] = [];
  private page: Page | null = null;
  private headings = '';

  constructor(
    private readonly fetch: (query: Query) => Promise<Page>,
    private readonly options: Options = {}
  ) {
    const turn = (label: string, symbol: string, offset: (page: Page) => number) =>
      iconButton(label, symbol, () => this.page && this.load(offset(this.page)));
    this.turns = [
      turn('First page', 'first', () => 0),
      turn('Previous page', 'left', page => Math.max(page.offset - page.size, 0)),
      turn('Next page', 'right', page => page.offset + page.size),
      turn('Last page', 'last', page => Math.floor((page.total - 1) / page.size) * page.size)
    ];
    this.element = div('grid', this.scroller, this.status.element, div('pager', this.range, ...this.turns));
  }

  get isFiltered(): boolean {
    return this.filters().length > 0;
  }

  /** Show or hide the row of filters. Hiding it clears them. */
  toggleFilters(): boolean {
    const shown = this.element.classList.toggle('filtering');
    if (shown) {
      this.head.querySelector('input')?.focus();
    } else if (this.typed.size) {
      this.typed.clear();
      this.head.querySelectorAll('input').forEach(input => (input.value = ''));
      void this.load();
    }
    return shown;
  }

  load(offset = 0): Promise<void> {
    return this.status.load(async () => {
      try {
        return this.draw(await this.fetch({ offset, sort: this.sort, filters: this.filters() }));
      } catch (error) {
        // Rows that answer an earlier question would be taken for the answer to this one.
        fill(this.body);
        fill(this.range);
        throw error;
      }
    });
  }

  show(page: Page): this {
    fill(this.status.element, ...this.draw(page));
    return this;
  }

  private draw(page: Page): Child[] {
    this.page = page;
    this.drawHead(page.columns);
    const row = (cells: Cell[], index: number) =>
      h(
        'tr',
        {},
        h('th', { scope: 'row' }, this.options.sign ?? number(page.offset + index + 1)),
        ...cells.map((value, column) => cell(value, page.columns[column])),
        h('td', { class: 'filler' })
      );
    fill(this.body, ...page.rows.map(row));
    this.scroller.scrollTop = 0;

    const last = Math.min(page.offset + page.size, page.total);
    const paged = page.total > page.size;
    const rows = `${paged ? `${number(page.offset + 1)}–${number(last)} of ` : ''}${counted(page.total, 'row')}`;
    const some = page.columns.length < page.width ? `first ${page.columns.length} of ` : '';
    fill(this.range, `${page.more ? 'First ' : ''}${rows} · ${some}${counted(page.width, 'column')}`);
    this.turns.forEach((each, index) => {
      each.hidden = !paged;
      each.disabled = index < 2 ? page.offset === 0 : last >= page.total;
    });
    return page.total ? [] : [this.options.nothing?.() ?? empty('table', 'No rows')];
  }

  /** It is rebuilt only when the columns change, so that a filter keeps the focus. */
  private drawHead(columns: Column[]): void {
    if (this.headings !== JSON.stringify(columns)) {
      this.headings = JSON.stringify(columns);
      const cells = columns.map(column => this.heading(column));
      fill(this.head, h('tr', {}, h('td'), ...cells, h('td', { class: 'filler' })));
    }
    this.head.querySelectorAll('th').forEach((element, index) => {
      const descending = this.sort.find(([name]) => name === columns[index].name)?.[1];
      element.ariaSort = descending === undefined ? null : descending ? 'descending' : 'ascending';
    });
  }

  private heading({ name, type, numeric, changes }: Column): HTMLElement {
    const { sortable } = this.options;
    const label = h(
      sortable ? 'button' : 'div',
      { class: 'heading', title: name, onclick: sortable ? () => this.sortBy(name) : null },
      span('name', span('clip', name), sortable && icon('up')),
      span('type', changes ? span('changes', `${number(changes)} changed`) : type)
    );
    const filter = h('input', {
      placeholder: 'Filter',
      title: FILTER_HELP,
      'aria-label': `Filter ${name}`,
      size: 1
    });
    filter.value = this.typed.get(name) ?? '';
    filter.addEventListener('input', () => {
      this.typed.set(name, filter.value);
      void this.load();
    });
    return h('th', { scope: 'col', class: numeric && 'numeric' }, label, filter);
  }

  private sortBy(name: string): void {
    const [column, descending] = this.sort[0] ?? [];
    this.sort = column !== name ? [[name, false]] : descending ? [] : [[name, true]];
    void this.load();
  }

  private filters(): Query['filters'] {
    return [...this.typed].flatMap(([name, typed]): Query['filters'] => {
      const [, operator, value] = /^\s*(>=|<=|!=|=|>|<)?\s*(.*?)\s*$/.exec(typed) ?? [];
      if (!operator && /^(not )?null$/i.test(value)) {
        return [[name, value.length > 4 ? 'is_not_null' : 'is_null', null]];
      }
      const numeric = this.page?.columns.find(column => column.name === name)?.numeric;
      return value ? [[name, operator ?? (numeric ? '=' : 'contains'), value]] : [];
    });
  }
}

function cell(value: Cell, column: Column): HTMLElement {
  const kind = column.numeric ? 'numeric' : '';
  if (!Array.isArray(value)) {
    return h('td', { class: kind, title: value && value.length > 30 ? value : null }, text(value));
  }
  const [old, now] = value;
  const title = `${old ?? 'null'} → ${now ?? 'null'}`;
  return h(
    'td',
    { class: `changed ${kind}`, title },
    h('del', {}, text(old)),
    icon('arrow'),
    h('ins', {}, text(now))
  );
}

function text(value: Text): Child {
  return value ? value.replaceAll('\n', '↵') : span('null', value === null ? 'null' : 'empty');
}

export function table(link: Link, state: { page: Page; listing: boolean }): HTMLElement {
  const fetch = ({ offset, sort }: Query) => link.call<Page>('page', { offset, sort });
  const { element } = new Grid(fetch, { sortable: !state.page.more }).show(state.page);
  element.classList.toggle('listing', state.listing);
  return element;
}
