import './styles/index.css';

import type { AnyModel } from '@anywidget/types';

import { card } from './card';
import { Connection } from './connection';
import { diff } from './diff';
import { addIcons, div } from './dom';
import { explorer } from './explorer';
import { graph } from './graph';
import { table } from './grid';
import { mountOutputs } from './outputs';
import { plan } from './plan';

const STARTED = 'tabsdata-lab:widgets-started';

export default function widget() {
  let adopt: (host: Element) => void;

  function initialize({ model }: { model: AnyModel }): () => void {
    const life = new AbortController();
    const token: string = model.get('token');

    // A notebook that is closed and opened again gets a new model, which takes over from this one.
    document.dispatchEvent(new Event(`${STARTED}:${token}`));
    document.addEventListener(`${STARTED}:${token}`, () => life.abort(), { signal: life.signal });
    // The kernel has stopped or restarted.
    model.on('comm_live_update', () => life.abort());

    addIcons(model.get('icons'));
    const connection = new Connection(model, { card, diff, explorer, graph, plan, table }, life.signal);
    adopt = mountOutputs(connection, token, model.get('styles'), life.signal);
    return () => life.abort();
  }

  /** Only a model that serves a single view is ever displayed itself. */
  function render({ model, el }: { model: AnyModel; el: HTMLElement }): void {
    adopt(el.appendChild(div(`td-view td-hub-${model.get('token')} td-id-${model.get('alone')}`)));
  }

  return { initialize, render };
}
