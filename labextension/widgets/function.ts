/** A function's code, runs and logs, under the graph. */

import { flow, launcher } from './card';
import { code, type Log, traceback } from './code';
import type { Link } from './connection';
import { badge, type Child, div, empty, h, icon, note, Region, span, tabs } from './dom';
import { duration, moment, words } from './format';
import { STOPPED } from './plan';
import { statusIcon } from './runs';

export interface FunctionFacts {
  function: string;
  kind: string;
  version: number;
  status: string;
  reason: string | null;
  inputs: string[];
  outputs: string[];
  connector: string | null;
  schedule: string | null;
}

interface PastRun {
  plan: number;
  status: string;
  reason: string | null;
  code_version: number;
  wrote: string[];
  started_at: number | null;
  stopped_at: number | null;
  log: Log;
  error: string | null;
}

export function functionPanel(link: Link, facts: FunctionFacts, planStopped: () => void) {
  const name = facts.function;
  const body = new Region(div('function-body'));
  const summary = span('heading-group grow');
  const reason = div('');
  let tab: 'code' | 'runs' = 'code';

  const load = () =>
    body.load(async () => {
      const found = await link.call<{ code: string; runs: PastRun[] }>('function', { name });
      if (tab === 'runs') {
        return history(found.runs);
      }
      return [
        found.code.trim()
          ? code(found.code)
          : empty(facts.kind, 'No code of its own', 'It passes data through, or comes from a package.')
      ];
    });
  const picker = tabs(
    [
      ['code', 'Code'],
      ['runs', 'Runs and logs']
    ],
    key => {
      tab = key;
      void load();
    }
  );
  const { buttons, plan } = launcher(link, name, facts.kind, started => {
    started.element.addEventListener(STOPPED, planStopped);
    if (started.element.dataset.status !== 'running') {
      planStopped();
    }
  });

  function update(now: FunctionFacts): void {
    const schedule = now.schedule ? badge(`scheduled ${now.schedule}`) : '';
    summary.replaceChildren(flow({ ...now, name }), badge(`v${now.version}`), schedule);
    const why = now.status === 'failed' ? `Failed: ${now.reason}.` : `Stale: ${now.reason}.`;
    reason.replaceChildren(now.reason ? note(why, now.status === 'failed' ? 'bad' : 'warn') : '');
    void load();
  }
  update(facts);
  return {
    update,
    element: div(
      'function',
      div('bar', summary, buttons),
      reason,
      plan,
      div('tab-bar', picker.element),
      body.element
    )
  };
}

function history(runs: PastRun[]): Child[] {
  if (!runs.length) {
    return [empty('clock', 'It has not run yet', 'Run it, or preview what it would change.')];
  }
  return runs.map((run, index) => {
    const { started_at: from, stopped_at: to, log, error } = run;
    const outcome =
      (run.status === 'committed' && run.wrote.join(', ')) || run.reason?.split('\n')[0] || words(run.status);
    return h(
      'details',
      { class: 'past-run', open: index === 0 && Boolean(log.text || error) },
      h(
        'summary',
        { class: 'run-line' },
        statusIcon(run.status),
        span('name', `Plan ${run.plan}`),
        span('outcome clip', `${outcome} · code v${run.code_version}`),
        span('when', from !== null && moment(from)),
        span('took', from !== null && to !== null && duration((to - from) / 1000)),
        icon('right')
      ),
      div(
        'logs',
        log.cut && span('muted', `The end of the log. %td_logs ${run.plan} shows it all.`),
        log.text && h('pre', { class: 'log', tabindex: 0 }, log.text.trimEnd()),
        error && traceback(error),
        !log.text && !error && span('muted', 'It printed nothing.')
      )
    );
  });
}
