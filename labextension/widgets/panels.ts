/** What the explorer says of one version, besides its rows. */

import { chip } from './card';
import { code } from './code';
import { SCHEMA_TONES } from './diff';
import { badge, type Child, div, empty, h, icon, note, span } from './dom';
import { counted, moment, number } from './format';

interface Profile {
  name: string;
  dtype: string;
  nulls: number;
  distinct: number;
  is_estimate: boolean;
  not_finite: number;
  min: string | null;
  max: string | null;
  mean: string | null;
  histogram: { low: string; high: string; count: number }[];
  top_values: [string, number][];
}

interface Step {
  table: string;
  version: number;
  plan: number | null;
  committed_at: number;
  function: string | null;
  code_version: number | null;
  inputs: string[];
  source: string | null;
  restored_from: number | null;
  code: string | null;
}

export function profiles({ columns, width }: { columns: Profile[]; width: number }, rows: number): Child[] {
  if (!rows || !width) {
    return [empty('table', 'Nothing to profile', 'This version has no rows.')];
  }
  const cut =
    columns.length < width && note(`These are the first ${columns.length} of ${counted(width, 'column')}.`);
  return [div('profiles', ...columns.map(column => profile(column, rows))), cut];
}

function profile(column: Profile, rows: number): HTMLElement {
  const { histogram, top_values: common, nulls } = column;
  const tallest = Math.max(1, ...histogram.map(bin => bin.count));
  const bins = histogram.map(({ low, high, count }) =>
    h('span', {
      title: `${low} to ${high}: ${counted(count, 'row')}`,
      style: `height: ${count && Math.max((100 * count) / tallest, 4)}%`
    })
  );
  const values = common
    .slice(0, 3)
    .map(([value, count]) =>
      h(
        'div',
        { title: value, style: `--share: ${(100 * count) / rows}%` },
        span('clip grow', value),
        span('muted', number(count))
      )
    );
  const end = (value: string | null) => h('span', { class: 'clip', title: value }, value);
  const facts = [
    nulls ? counted(nulls, 'null') : 'no nulls',
    `${column.is_estimate ? '≈' : ''}${number(column.distinct)} distinct`,
    column.not_finite && `${number(column.not_finite)} not finite`
  ];
  return div(
    'profile',
    div(
      'profile-name',
      h('span', { class: 'title clip', title: column.name }, column.name),
      span('muted', column.dtype)
    ),
    bins.length
      ? div('shape', div('histogram', ...bins), div('ends muted', end(column.min), end(column.max)))
      : div('shape common', ...values),
    div('muted', facts.filter(Boolean).join(' · '), column.mean && div('', `mean ${column.mean}`))
  );
}

export function schema(columns: { name: string; type: string | null; before: string | null }[]): Child[] {
  const rows = columns.map(({ name, type, before }, index) => {
    const change = type === before ? null : !before ? 'added' : !type ? 'dropped' : 'retyped';
    return h(
      'tr',
      {},
      h('th', { scope: 'row' }, type && number(index + 1)),
      h('td', { title: name }, type ? name : h('s', {}, name)),
      h('td', { class: 'muted', title: type ?? before }, type ?? before),
      h(
        'td',
        { class: 'filler' },
        change && badge(change === 'retyped' ? `was ${before}` : change, SCHEMA_TONES[change])
      )
    );
  });
  const head = h(
    'tr',
    {},
    h('td'),
    ...['Column', 'Type', ''].map(name => h('th', { scope: 'col' }, div('heading', span('name', name))))
  );
  return [
    div(
      'grid',
      h(
        'div',
        { class: 'scroller', tabindex: 0 },
        h('table', {}, h('thead', {}, head), h('tbody', {}, ...rows))
      )
    )
  ];
}

export function provenance({ steps, total }: { steps: Step[]; total: number }): Child[] {
  const cut =
    steps.length < total && note(`These are the nearest ${steps.length} of ${counted(total, 'version')}.`);
  return [div('steps', ...steps.map(step), cut)];
}

function step(it: Step, index: number): HTMLElement {
  const inputs = it.inputs.length
    ? it.inputs.map(name => chip('table', name))
    : it.source
      ? [chip('file', it.source)]
      : [];
  const made = it.function
    ? [span('muted', 'by'), span('title clip', it.function), badge(`v${it.code_version}`)]
    : [span('muted', 'restored')];
  return h(
    'details',
    { class: 'step', open: index === 0 },
    h(
      'summary',
      {},
      icon('right'),
      chip('table', `${it.table}@${it.version}`),
      ...made,
      span('muted when', `Plan ${it.plan} · ${moment(it.committed_at)}`)
    ),
    inputs.length > 0 && div('flow', span('muted', 'From'), ...inputs),
    it.code && code(it.code)
  );
}
