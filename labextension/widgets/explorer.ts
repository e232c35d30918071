import type { Link } from './connection';
import {
  type Child,
  div,
  empty,
  failure,
  fill,
  h,
  icon,
  iconButton,
  Region,
  searchBox,
  span,
  tabs
} from './dom';
import { counted, moment } from './format';
import { Grid, type Page } from './grid';
import { profiles, provenance, schema } from './panels';
import { markBadges, type Selection, Timeline, type Versions } from './timeline';

interface State extends Versions {
  table: string;
  selected: number | null;
  page: Page | null;
}

type Tab = 'rows' | 'profile' | 'schema' | 'provenance' | 'changes';

const TABS: [Tab, string][] = [
  ['rows', 'Rows'],
  ['profile', 'Profile'],
  ['schema', 'Schema'],
  ['provenance', 'Provenance'],
  ['changes', 'Changes']
];

export function explorer(link: Link, first: State): HTMLElement {
  const root = div('');
  const reload = iconButton('Reload', 'reload', () =>
    link.call<State>('reload').then(draw, error => root.append(failure(error)))
  );

  function draw(state: State): void {
    if (state.selected === null) {
      const bar = div('bar', icon('table'), span('title grow', state.table), reload);
      fill(
        root,
        bar,
        empty('clock', 'No versions yet', 'Run the function that writes this table to make the first.')
      );
    } else {
      fill(root, ...new Explorer(link, state, reload).parts);
    }
  }
  draw(first);
  return root;
}

class Explorer {
  readonly parts: HTMLElement[];
  private readonly heading = span('heading-group grow');
  private readonly tools = span('actions');
  private readonly body = new Region(div('pane-body'));
  private readonly picker = tabs(TABS, tab => this.show(tab));
  private readonly timeline: Timeline;
  private readonly grid: Grid;
  private readonly rowTools: HTMLElement[];
  private selection: Selection;
  private tab: Tab = 'rows';
  private search = '';
  /** The columns that match rows in a diff. Null is the table's own key. */
  private key: string[] | null = null;

  constructor(
    private readonly link: Link,
    private readonly state: State,
    reload: HTMLElement
  ) {
    this.selection = { index: state.numbers.indexOf(state.selected as number), other: null };
    this.timeline = new Timeline(link, state, (index, second) => this.pick(index, second));
    this.grid = new Grid(
      query => link.call<Page>('page', { ...query, version: this.version, search: this.search }),
      {
        sortable: true,
        nothing: () =>
          this.search || this.grid.isFiltered
            ? empty('search', 'No rows match')
            : empty('table', 'This version has no rows')
      }
    );
    const search = searchBox('Search rows', text => {
      this.search = text;
      void this.grid.load();
    });
    const filter = iconButton(
      'Filter by column',
      'filter',
      () => (filter.ariaPressed = String(this.grid.toggleFilters()))
    );
    this.rowTools = [search.element, filter];
    const copy = iconButton('Copy the reference', 'copy', () =>
      navigator.clipboard.writeText(`${state.table}@${this.version}`).catch(() => {})
    );
    copy.hidden = !navigator.clipboard;
    const pane = div('pane', div('tab-bar', this.picker.element, this.tools), this.body.element);
    this.parts = [
      div('bar', icon('table'), this.heading, span('actions', copy, reload)),
      this.timeline.chart,
      div('split', this.timeline.list, pane)
    ];

    this.drawSelection();
    if (state.page) {
      // It came with the view, so it shows even while the kernel is busy.
      fill(this.body.element, this.grid.show(state.page).element);
      fill(this.tools, ...this.rowTools);
    } else {
      this.show('rows');
    }
  }

  private get version(): number {
    return this.state.numbers[this.selection.index];
  }

  private pick(index: number, second: boolean): void {
    const compares = second && index !== this.selection.index;
    this.selection = compares ? { index: this.selection.index, other: index } : { index, other: null };
    this.link.call('select', { version: this.version }).catch(() => {});
    this.drawSelection();
    this.show(compares ? 'changes' : this.tab);
  }

  private drawSelection(): void {
    const { table, rows, times, numbers } = this.state;
    const { index } = this.selection;
    this.timeline.select(this.selection);
    fill(
      this.heading,
      span('title clip reference', `${table}@${this.version}`),
      ...markBadges(this.timeline.marksAt(index)),
      span(
        'muted clip',
        `${counted(rows[index], 'row')} · ${moment(times[index])} · ${counted(numbers.length, 'version')}`
      )
    );
  }

  private show(tab: Tab): void {
    if (tab !== this.tab || !this.tools.childElementCount) {
      fill(this.tools, ...(tab === 'rows' ? this.rowTools : []));
    }
    this.tab = tab;
    this.picker.mark(tab);
    void this.body.load(() => this.content());
  }

  private async content(): Promise<Child[]> {
    const { link, tab } = this;
    const { index } = this.selection;
    const asked = { version: this.version };
    if (tab !== 'provenance' && this.timeline.marksAt(index)?.removed) {
      return [empty('clock', 'A vacuum removed this version', 'Its provenance is kept.')];
    }
    switch (tab) {
      case 'rows':
        await this.grid.load();
        return [this.grid.element];
      case 'profile':
        return profiles(await link.call('profile', asked), this.state.rows[index]);
      case 'schema':
        return schema(await link.call('schema', asked));
      case 'provenance':
        return provenance(await link.call('provenance', asked));
      case 'changes':
        return this.changes();
    }
  }

  private async changes(): Promise<Child[]> {
    const { index, other } = this.selection;
    const { numbers } = this.state;
    const against = other ?? index - 1;
    if (against < 0) {
      const advice =
        numbers.length > 1
          ? 'Hold Shift and pick another to compare it with.'
          : 'The next run will give you one to compare it with.';
      return [empty('clock', 'This is the first version', advice)];
    }
    const pair = { old: numbers[Math.min(index, against)], new: numbers[Math.max(index, against)] };
    const columns = await this.link.call<string[]>('shared_columns', pair);
    const keys = [null, [], ...columns.map(name => [name])];
    this.key = keys.find(key => JSON.stringify(key) === JSON.stringify(this.key)) ?? null;
    const key = h(
      'select',
      {},
      ...['the table’s key', 'whole rows', ...columns].map(label => h('option', {}, label))
    );
    key.selectedIndex = keys.indexOf(this.key);
    const version = h('input', {
      type: 'number',
      min: numbers[0],
      max: numbers[numbers.length - 1],
      value: numbers[against]
    });
    key.addEventListener('change', () => {
      this.key = keys[key.selectedIndex];
      this.show('changes');
    });
    version.addEventListener('change', () => {
      const place = numbers.indexOf(version.valueAsNumber);
      return place >= 0 ? this.pick(place, true) : version.reportValidity();
    });
    const controls = div(
      'compare',
      h('label', {}, 'Compare with @', version),
      h('label', {}, 'Match rows by', key),
      span('muted grow hint', 'or Shift-click a version')
    );
    const found = await this.link
      .nest('diff', { ...pair, key: this.key })
      .then(diff => diff.element, failure);
    return [controls, found];
  }
}
