/** The messages between the kernel's views and their counterparts here. */

import type { AnyModel } from '@anywidget/types';

import { h } from './dom';

export interface Opening {
  view: string;
  kind: string;
  serial: number;
  state: unknown;
}

type Update = { type: 'update'; view: string; serial: number; change: unknown };
type Message =
  | Update
  | ({ type: 'open' } & Opening)
  | { type: 'closed'; view: string }
  | { type: 'reply'; request: string; result?: unknown; error?: string };

type Draw = (link: Link, state: never) => HTMLElement;

const EARLY_UPDATES_KEPT = 100;

/** One view's line to the kernel. */
export class Link {
  readonly id: string;
  readonly element: HTMLElement;
  onUpdate: (change: never) => void = () => {};

  private readonly life = new AbortController();
  private serial: number;
  private pending = 0;

  constructor(
    readonly connection: Connection,
    opening: Opening
  ) {
    this.id = opening.view;
    this.serial = opening.serial;
    this.element = h('div', { class: `view ${opening.kind}` });
  }

  /** Aborted when the view closes. Tie every timer and outside listener to it. */
  get signal(): AbortSignal {
    return this.life.signal;
  }

  async call<Result = void>(action: string, args: object = {}): Promise<Result> {
    this.element.dataset.pending = String(++this.pending);
    try {
      return (await this.connection.request(this.id, action, args)) as Result;
    } finally {
      this.element.dataset.pending = String(--this.pending);
    }
  }

  /** Call a method that opens a view inside this one. */
  async nest(action: string, args: object): Promise<Link> {
    return this.connection.open(await this.call<Opening>(action, args));
  }

  watchSize(element: Element, resized: () => void): void {
    const observer = new ResizeObserver(() => element.clientWidth && resized());
    observer.observe(element);
    this.signal.addEventListener('abort', () => observer.disconnect());
  }

  receive(update: Update): void {
    if (update.serial > this.serial) {
      this.serial = update.serial;
      this.onUpdate(update.change as never);
    }
  }

  end(): void {
    this.life.abort();
  }
}

export class Connection {
  readonly links = new Map<string, Link>();
  onOpen: (link: Link) => void = () => {};

  private readonly waiting = new Map<string, (reply: { result?: unknown; error?: string }) => void>();
  private early: Update[] = [];
  // Every tab on a kernel gets every reply.
  private readonly tab = Math.random().toString(36).slice(2);
  private requests = 0;

  constructor(
    readonly model: AnyModel,
    private readonly kinds: Record<string, Draw>,
    signal: AbortSignal
  ) {
    const receive = (message: Message) => this.receive(message);
    model.on('msg:custom', receive);
    signal.addEventListener('abort', () => {
      model.off('msg:custom', receive);
      this.links.forEach(link => link.end());
      this.links.clear();
    });
  }

  get kernelIsBusy(): boolean {
    return (this.model.widget_manager as { kernel?: { status: string } }).kernel?.status === 'busy';
  }

  request(view: string, action: string, args: object = {}): Promise<unknown> {
    return new Promise((resolve, reject) => {
      const request = `${this.tab}-${++this.requests}`;
      this.waiting.set(request, ({ result, error }) => (error ? reject(new Error(error)) : resolve(result)));
      this.model.send({ view, action, request, arguments: args });
    });
  }

  open(opening: Opening): Link {
    let link = this.links.get(opening.view);
    if (!link) {
      link = new Link(this, opening);
      this.links.set(link.id, link);
      link.element.append(
        this.kinds[opening.kind](link, opening.state as never),
        h('div', { class: 'waiting' }, 'Waiting for the kernel…')
      );
      for (const update of this.early.filter(each => each.view === opening.view)) {
        link.receive(update);
      }
    }
    return link;
  }

  private receive(message: Message): void {
    if (message.type === 'reply') {
      this.waiting.get(message.request)?.(message);
      this.waiting.delete(message.request);
    } else if (message.type === 'open') {
      this.onOpen(this.open(message));
    } else if (message.type === 'closed') {
      this.links.get(message.view)?.end();
      this.links.delete(message.view);
    } else if (this.links.has(message.view)) {
      this.links.get(message.view)?.receive(message);
    } else {
      this.early = [...this.early.slice(-EARLY_UPDATES_KEPT), message];
    }
  }
}
