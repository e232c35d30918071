import { Canvas } from './canvas';
import type { Link } from './connection';
import { button, div, empty, failure, fill, h, icon, iconButton, Region, searchBox, span } from './dom';
import { type FunctionFacts, functionPanel } from './function';
import type { Layout, Node } from './geometry';

interface State {
  name: string | null;
  summary: string;
  layout: Layout;
  picture: string;
  functions: FunctionFacts[];
}

const ZOOM_STEP = 1.3;
const DIRECTIONS: Record<string, [number, number]> = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1]
};

const nameOf = (node: Node) => node.id.slice(2);

export function graph(link: Link, state: State): HTMLElement {
  const canvas = new Canvas(link);
  const heading = span('heading-group grow');
  const tally = h('span', { class: 'muted', role: 'status' });
  const problem = div('');
  const nothing = empty(
    'publisher',
    'No functions yet',
    'Start a cell with ',
    h('code', {}, '%%td_publisher'),
    ' to add the first.'
  );
  const details = new Region(div('details'));
  let selected: Node | undefined;
  let panel: ReturnType<typeof functionPanel> | undefined;
  let matches: Node[] = [];

  const search = searchBox('Find', () => mark());
  const focus = button('Focus', 'focus', () => selected && reload('focus', { name: nameOf(selected) }));
  const clear = iconButton('Close the details', 'close', () => select(undefined));
  focus.title = 'Show only what is upstream and downstream of the selection';
  const tools = span(
    'actions',
    iconButton('Zoom out', 'minus', () => canvas.zoomBy(1 / ZOOM_STEP)),
    iconButton('Zoom in', 'plus', () => canvas.zoomBy(ZOOM_STEP)),
    iconButton('Fit', 'fit', () => canvas.fit())
  );
  const footer = div('legend-bar', legend(), span('actions', focus, clear));

  async function reload(action = 'reload', args = {}): Promise<void> {
    try {
      draw(await link.call<State>(action, args));
      fill(problem);
    } catch (error) {
      fill(problem, failure(error));
    }
  }

  function draw(next: State): void {
    state = next;
    const { nodes } = state.layout;
    nothing.hidden = nodes.length > 0;
    [canvas.element, footer, search.element, tools].forEach(each => (each.hidden = !nodes.length));
    fill(
      heading,
      state.name !== null && button('Graph', null, () => reload('focus', { name: null }), 'link'),
      state.name !== null && icon('right'),
      span('title clip', state.name ?? 'Graph'),
      nodes.length > 0 && span('muted clip roomy', state.summary)
    );
    canvas.show(state.layout, state.picture);
    nodes.forEach(makeClickable);
    selected = nodes.find(node => node.id === selected?.id);
    const facts = factsOf(selected);
    if (!selected) {
      select(undefined);
    } else if (facts) {
      panel?.update(facts);
    }
    mark();
  }

  const factsOf = (node?: Node) => state.functions.find(each => `f:${each.function}` === node?.id);

  function makeClickable(node: Node): void {
    const shape = canvas.shapes.get(node.id) as SVGElement;
    shape.role = 'button';
    shape.ariaLabel = `${node.kind} ${nameOf(node)}, ${node.detail}`;
    shape.addEventListener('click', () => select(node === selected ? undefined : node));
    shape.addEventListener('keydown', event => {
      const next = DIRECTIONS[event.key] && neighbour(state.layout, node, DIRECTIONS[event.key]);
      if (next) {
        canvas.reveal(next);
        canvas.shapes.get(next.id)?.focus({ preventScroll: true });
      } else if (event.key === 'Enter' || event.key === ' ' || event.key === 'Escape') {
        select(event.key === 'Escape' ? undefined : node);
      } else if (!DIRECTIONS[event.key]) {
        return;
      }
      event.preventDefault();
    });
  }

  function select(node: Node | undefined): void {
    selected = node;
    const facts = factsOf(node);
    panel = facts && functionPanel(link, facts, () => void reload());
    const shown = panel?.element;
    void details.load(async () => {
      if (node?.status === 'missing') {
        return [
          empty(
            'warning',
            `No function writes ${nameOf(node)}`,
            'Register one that does, or correct the name in its readers.'
          )
        ];
      }
      return shown ? [shown] : node ? [(await link.nest('table', { name: nameOf(node) })).element] : [];
    });
    if (node) {
      canvas.reveal(node);
    }
    mark();
  }

  /** Light the search's matches, or else the selection's lineage. */
  function mark(): void {
    const text = search.input.value.trim().toLowerCase();
    matches = text ? state.layout.nodes.filter(node => nameOf(node).toLowerCase().includes(text)) : [];
    const place = matches.indexOf(selected as Node) + 1;
    fill(tally, text && (place ? `${place} of ${matches.length}` : `${matches.length || 'None'} found`));
    const found = new Set(matches.map(node => node.id));
    canvas.highlight(selected && (place || !text) ? lineage(state.layout, selected.id) : text ? found : null);
    const entry = selected?.id ?? canvas.shapes.keys().next().value;
    canvas.shapes.forEach((shape, id) => {
      shape.ariaPressed = String(id === selected?.id);
      shape.tabIndex = id === entry ? 0 : -1;
      shape.classList.toggle('found', found.has(id));
    });
    focus.hidden = !selected || nameOf(selected) === state.name;
    clear.hidden = !selected;
  }

  search.input.addEventListener('keydown', event => {
    if (event.key === 'Enter' && matches.length) {
      select(matches[(matches.indexOf(selected as Node) + 1) % matches.length]);
    }
  });
  draw(state);
  return div(
    '',
    div(
      'bar',
      heading,
      tally,
      search.element,
      span(
        'actions',
        tools,
        iconButton('Reload', 'reload', () => reload())
      )
    ),
    problem,
    nothing,
    canvas.element,
    footer,
    details.element
  );
}

function legend(): HTMLElement {
  const entries = { function: 'function', table: 'table', triggers: 'triggers', reads: 'only reads' };
  return span(
    'legend',
    ...Object.entries(entries).map(([key, label]) => span('', span(`key key-${key}`), label))
  );
}

function lineage({ edges }: Layout, id: string): Set<string> {
  const follow = (from: 'source' | 'target', to: 'source' | 'target') => {
    const found = new Set([id]);
    for (const each of found) {
      edges.filter(edge => edge[from] === each).forEach(edge => found.add(edge[to]));
    }
    return found;
  };
  return new Set([...follow('source', 'target'), ...follow('target', 'source')]);
}

/** The nearest node in a direction. Left and right prefer one that is joined to it. */
function neighbour({ nodes, edges }: Layout, from: Node, [x, y]: [number, number]): Node | undefined {
  const joined = new Set(
    edges
      .filter(edge => edge.source === from.id || edge.target === from.id)
      .flatMap(edge => [edge.source, edge.target])
  );
  const along = (node: Node) => (node.x - from.x) * x + (node.y - from.y) * y;
  const across = (node: Node) => Math.abs((node.x - from.x) * y + (node.y - from.y) * x);
  const cost = (node: Node) => along(node) + 3 * across(node) + (x && !joined.has(node.id) ? 1e6 : 0);
  return nodes.filter(node => along(node) > 0).sort((a, b) => cost(a) - cost(b))[0];
}
