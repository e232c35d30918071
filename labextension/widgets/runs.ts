/** One run of a live plan: its state, its span on the plan's timeline, its plugin's bar and its log. */

import type { Log } from './code';
import type { Link } from './connection';
import { button, div, failure, fill, h, icon, span } from './dom';
import { bytes, clamp, compact, counted, duration, number, words } from './format';

interface Progress {
  phase?: string;
  done?: number;
  total?: number;
  note?: string;
  chunks?: number;
  rows?: number;
  bytes?: number;
  plugin_started?: number;
  plugin_stopped?: number;
}

export interface Run {
  number: number;
  function: string;
  kind: string;
  status: string;
  reason: string | null;
  attempts: number;
  owed_from: number | null;
  about: string | null;
  wrote: string[];
  rows: number[];
  started_at: number | null;
  stopped_at: number | null;
  progress: Progress;
  error: string | null;
  log: Log;
}

const STATUSES: Record<string, [symbol: string, tone: string]> = {
  waiting: ['clock', ''],
  running: ['spinner', 'accent'],
  done: ['check', 'good'],
  committed: ['check', 'good'],
  previewed: ['eye', 'accent'],
  skipped: ['minus', ''],
  on_hold: ['pause', 'warn'],
  canceled: ['stop', ''],
  failed: ['close', 'bad']
};

// Seconds. A rate over less would mean nothing, or in the end only tell how long starting took.
const SHORTEST_RATE = 0.1;
const SHORTEST_FINAL_RATE = 1;
const SHORTEST_BAR = 1;

export const toneOf = (status: string) => STATUSES[status]?.[1] ?? '';

export function statusIcon(status: string): HTMLElement {
  const attributes = {
    class: `status ${toneOf(status)}`,
    role: 'img',
    'aria-label': words(status),
    title: words(status)
  };
  return h('span', attributes, icon(STATUSES[status]?.[0] ?? 'clock'));
}

export class RunRow {
  readonly element: HTMLElement;
  private readonly mark = span('mark');
  private readonly outcome = span('outcome clip');
  private readonly extent = span('extent');
  private readonly took = span('took');
  private readonly filled = span('');
  private readonly meter = h('div', { class: 'meter', role: 'progressbar' }, this.filled);
  private readonly facts = span('facts');
  private readonly plugin = div('plugin', this.meter, this.facts);
  private readonly text = h('pre', { class: 'log', tabindex: 0 });
  private readonly more: HTMLElement;
  private readonly logs: HTMLElement;
  private readonly line: HTMLButtonElement;
  /** Unset until the user opens or closes the log. Until then, it is open if it has anything in it. */
  private opened?: boolean;
  private run!: Run;

  /** While `isOneOfMany`, runs take its place in quick succession, so it keeps its height. */
  constructor(
    link: Link,
    run: Run,
    private readonly isOneOfMany: () => boolean
  ) {
    this.more = button('Show the whole log', null, () => this.showWholeLog(link), 'link');
    this.logs = div('logs', this.more, this.text);
    this.meter.ariaLabel = `Progress of ${run.function}`;
    this.line = h(
      'button',
      { class: 'run-line', onclick: () => this.toggle() },
      this.mark,
      h('span', { class: 'name clip', title: run.function }, run.function),
      this.outcome,
      span('track', this.extent),
      this.took,
      icon('right')
    );
    this.element = h(
      'div',
      { class: 'run', 'data-function': run.function },
      this.line,
      this.plugin,
      this.logs
    );
    this.update(run);
  }

  update(change: Partial<Run>): Run {
    const before: Run | undefined = this.run;
    const run = (this.run = { ...before, ...change });
    if (run.status !== before?.status) {
      this.element.dataset.status = run.status;
      fill(this.mark, statusIcon(run.status));
      this.extent.className = `extent ${toneOf(run.status)}`;
    }
    this.outcome.textContent = this.outcome.title = outcome(run);
    this.showLogs();
    if (change.log) {
      const following = this.text.scrollTop + this.text.clientHeight >= this.text.scrollHeight - 8;
      this.text.textContent = run.log.text.trimEnd();
      this.more.hidden = !run.log.cut;
      if (following) {
        this.scrollLog();
      }
    }
    return run;
  }

  scrollLog(): void {
    this.text.scrollTop = this.text.scrollHeight;
  }

  /** Redraw what depends on the time. The timeline runs from `start` to `now`. */
  tick(start: number, now: number): void {
    const { started_at: from, stopped_at: to, status } = this.run;
    const share = (time: number) => 100 * clamp((time - start) / Math.max(now - start, 1e-3), 0, 1);
    this.extent.hidden = from === null;
    this.line.classList.toggle('unstarted', from === null && status !== 'waiting');
    if (from !== null) {
      this.extent.style.left = `${share(from)}%`;
      this.extent.style.width = `${share(to ?? now) - share(from)}%`;
    }
    this.took.textContent = from === null ? '' : duration((to ?? now) - from);
    this.drawPlugin(status === 'running', to ?? now);
    this.showLogs();
  }

  private drawPlugin(running: boolean, now: number): void {
    const {
      done,
      total,
      note,
      chunks,
      rows,
      bytes: size,
      plugin_started,
      plugin_stopped
    } = this.run.progress;
    const active = running && !plugin_stopped;
    const seconds = plugin_started ? (plugin_stopped ?? now) - plugin_started : 0;
    const finished = plugin_stopped && (running || toneOf(this.run.status) === 'good');
    const share = finished ? 1 : total && done !== undefined ? clamp(done / total, 0, 1) : null;
    // Once the run is over, a bar with nothing to count would only repeat its status.
    this.plugin.hidden = !plugin_started || !(running || chunks || note || (done && share !== 1));
    this.plugin.hidden ||= this.isOneOfMany() && seconds < SHORTEST_BAR;
    this.meter.className = `meter ${toneOf(this.run.status)} ${share === null && active ? 'unknown' : ''}`;
    this.meter.ariaValueNow = share === null ? null : String(Math.round(100 * share));
    this.filled.style.width = `${100 * (share ?? 0)}%`;
    const facts = [
      share !== null ? `${Math.floor(100 * share)}%` : done !== undefined && `${number(done)} done`,
      chunks && counted(chunks, 'chunk'),
      rows && counted(rows, 'row'),
      size && bytes(size),
      seconds > (active ? SHORTEST_RATE : SHORTEST_FINAL_RATE) &&
        (rows ? `${compact(rows / seconds)} rows/s` : done && `${compact(done / seconds)}/s`),
      active && share && share < 1 && `${duration(Math.ceil((seconds * (1 - share)) / share))} left`,
      note
    ];
    this.facts.textContent = facts.filter(Boolean).join(' · ');
  }

  private toggle(): void {
    this.opened = Boolean(this.logs.hidden);
    this.showLogs();
    this.scrollLog();
  }

  private showLogs(): void {
    const printed = this.run.log.text !== '';
    this.line.disabled = !printed;
    this.logs.hidden = !(printed && (this.opened ?? !this.isOneOfMany()));
    this.line.ariaExpanded = printed ? String(!this.logs.hidden) : null;
  }

  private async showWholeLog(link: Link): Promise<void> {
    try {
      this.text.textContent = await link.call<string>('log', { number: this.run.number });
      this.more.hidden = true;
    } catch (error) {
      this.logs.append(failure(error));
    }
  }
}

function outcome(run: Run): string {
  const wrote = run.wrote.map((name, index) => `${name} · ${counted(run.rows[index], 'row')}`).join(', ');
  const reason = run.status === 'canceled' ? null : run.reason?.split('\n')[0];
  const succeeded = toneOf(run.status) === 'good';
  const unexplained = succeeded
    ? run.kind === 'subscriber'
      ? 'exported'
      : run.about
        ? null
        : 'nothing new'
    : words(run.status);
  return [
    run.status === 'running' ? run.progress.phase : succeeded ? wrote || reason || unexplained : unexplained,
    run.about,
    (wrote || !succeeded) && run.status !== 'running' && reason,
    run.attempts > 1 && `attempt ${run.attempts}`,
    run.owed_from && `owed from plan ${run.owed_from}`
  ]
    .filter(Boolean)
    .join(' · ');
}
