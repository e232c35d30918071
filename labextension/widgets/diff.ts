import type { Link } from './connection';
import { badge, div, empty, fill, h, icon, span, tabs } from './dom';
import { number } from './format';
import { Grid, type Page } from './grid';

type Kind = 'changed' | 'added' | 'removed';

interface SchemaChange {
  column: string;
  change: 'added' | 'dropped' | 'retyped';
  old_type: string | null;
  new_type: string | null;
}

interface State {
  old: string;
  new: string;
  key: string[];
  counts: Record<Kind, number>;
  schema: SchemaChange[];
  pages: Partial<Record<Kind, Page>>;
}

const SIGNS = { changed: '~', added: '+', removed: '−' };
export const SCHEMA_TONES = { added: 'good', dropped: 'bad', retyped: 'warn' };

export function diff(link: Link, state: State): HTMLElement {
  const kinds = Object.keys(state.pages) as Kind[];
  const body = div('');
  const grids = new Map<Kind, Grid>();

  function show(kind: Kind): void {
    const fetch = ({ offset }: { offset: number }) => link.call<Page>('page', { kind, offset });
    const grid = grids.get(kind) ?? new Grid(fetch, { sign: SIGNS[kind] }).show(state.pages[kind] as Page);
    grids.set(kind, grid);
    fill(body, grid.element).className = `rows-${kind}`;
  }

  if (kinds.length) {
    show(kinds[0]);
  } else if (state.schema.length) {
    fill(body, empty('check', 'No rows differ', 'The columns that both versions have hold the same values.'));
  } else {
    fill(body, empty('check', 'No differences', 'Both versions have the same rows and columns.'));
  }
  const label = (kind: Kind): [Kind, Node, string] => [
    kind,
    span(`count ${kind}`, number(state.counts[kind])),
    ` ${kind}`
  ];
  return div(
    '',
    div(
      'bar',
      icon('table'),
      span('title', state.old),
      icon('arrow'),
      span('title', state.new),
      span('muted grow', state.key.length ? `by ${state.key.join(', ')}` : 'by whole rows')
    ),
    state.schema.length > 0 &&
      div('schema-changes', span('muted', 'Columns'), ...state.schema.map(schemaChange)),
    kinds.length > 0 && div('tab-bar', tabs(kinds.map(label), show).element),
    body
  );
}

function schemaChange({ column, change, old_type, new_type }: SchemaChange): HTMLElement {
  const types = [old_type, new_type].filter(Boolean).join(' → ');
  const text = change === 'retyped' ? `${column}: ${types}` : `${column} ${change}`;
  return h('span', { title: types }, badge(text, SCHEMA_TONES[change]));
}
