/**
 * The graph's surface. ipycytoscape draws the shapes and edges, and pans. The kernel's picture lies
 * over it for the labels, which stay sharp and can take the focus. Where ipycytoscape's browser half
 * is missing, the picture shows its own shapes and edges.
 */

import type { Link } from './connection';
import { div, fill, picture } from './dom';
import { clamp } from './format';

type Point = [number, number];

export interface Node {
  id: string;
  kind: string;
  detail: string;
  status: string;
  x: number;
  y: number;
  width: number;
  height: number;
}

export interface Layout {
  nodes: Node[];
  edges: { source: string; target: string; kind: string; points: Point[] }[];
  boxes: { x: number; y: number; width: number; height: number }[];
  width: number;
  height: number;
}

interface Cytoscape {
  add(elements: object[]): void;
  batch(changes: () => void): void;
  destroy(): void;
  elements(): { remove(): void };
  getElementById(id: string): { data(key: string, value: unknown): void };
  on(event: string, handler: () => void): void;
  pan(): { x: number; y: number };
  resize(): void;
  style(sheet: object[]): void;
  viewport(view: { zoom: number; pan: { x: number; y: number } }): void;
}

interface CytoscapeView {
  el: HTMLElement;
  displayed: Promise<unknown>;
  cytoscape_obj: Cytoscape;
  trigger(event: string): void;
  remove(): void;
}

interface Manager {
  get_model(id: string): Promise<{ get(key: string): unknown }>;
  create_view(model: unknown): Promise<CytoscapeView>;
}

const [LEAST_ZOOM, MOST_ZOOM, READABLE_ZOOM] = [0.02, 2, 0.62];
const [LOWEST, TALLEST] = [130, 460];
const SMALL_GRAPH = 40;
const DIMMED = 0.35;

export class Canvas {
  readonly element = div('stage');
  readonly shapes = new Map<string, SVGElement>();
  private readonly labels = div('labels');
  private layout: Layout = { nodes: [], edges: [], boxes: [], width: 1, height: 1 };
  private cy?: Cytoscape;
  private model: string | null = null;
  private starting = false;
  private view = { zoom: 1, pan: { x: 0, y: 0 } };
  private moved = false;
  private theme?: string;

  constructor(private readonly link: Link) {
    this.element.append(this.labels);
    this.element.addEventListener('wheel', event => this.wheel(event), { capture: true });
    // The browser scrolls a focused node into sight, which would shift the labels off their shapes.
    this.element.addEventListener('scroll', () => this.element.scrollTo(0, 0));
    link.watchSize(this.element, () => this.resized());
    const theme = new MutationObserver(() => this.paint());
    theme.observe(document.body, { attributeFilter: ['data-jp-theme-name', 'data-jp-theme-light'] });
    link.signal.addEventListener('abort', () => theme.disconnect());
  }

  show(layout: Layout, source: string, model: string | null): void {
    const same = layout.width === this.layout.width && layout.height === this.layout.height;
    [this.layout, this.model] = [layout, model];
    this.moved &&= same;
    fill(this.labels, picture(source));
    this.shapes.clear();
    for (const shape of this.labels.querySelectorAll<SVGElement>('.td-node')) {
      this.shapes.set(shape.dataset.id ?? '', shape);
    }
    this.populate();
    if (this.element.clientWidth) {
      this.resized();
    }
  }

  /** Dim all but these nodes, or none. */
  highlight(ids: Set<string> | null): void {
    const lit = (...ends: string[]) => !ids || ends.every(id => ids.has(id));
    const lines = this.labels.querySelectorAll<SVGElement>('.td-edge');
    const set = (shape: SVGElement, id: string, on: boolean) => {
      shape.style.opacity = on ? '' : String(DIMMED);
      this.cy?.getElementById(id).data('opacity', on ? 1 : DIMMED);
    };
    const all = () => {
      this.shapes.forEach((shape, id) => set(shape, id, lit(id)));
      this.layout.edges.forEach((edge, index) => set(lines[index], `e:${index}`, lit(edge.source, edge.target)));
    };
    return this.cy ? this.cy.batch(all) : all();
  }

  fit(least = LEAST_ZOOM): void {
    const { clientWidth: width, clientHeight: height } = this.element;
    const zoom = clamp(Math.min(width / this.layout.width, height / this.layout.height), least, 1);
    const margin = (room: number, size: number) => Math.max(Math.round((room - size * zoom) / 2), 0);
    this.move(zoom, margin(width, this.layout.width), margin(height, this.layout.height));
  }

  zoomBy(factor: number, x = this.element.clientWidth / 2, y = this.element.clientHeight / 2): void {
    const { zoom, pan } = this.view;
    const next = clamp(zoom * factor, LEAST_ZOOM, MOST_ZOOM);
    this.moved = true;
    this.move(next, x - ((x - pan.x) * next) / zoom, y - ((y - pan.y) * next) / zoom);
  }

  /** Bring a node into sight at a size that can be read, unless it already is. */
  reveal(node: Node): void {
    const { clientWidth: width, clientHeight: height } = this.element;
    const { zoom, pan } = this.view;
    const within = (centre: number, size: number, start: number, room: number) =>
      start + (centre - size / 2) * zoom >= 0 && start + (centre + size / 2) * zoom <= room;
    if (zoom < READABLE_ZOOM || !within(node.x, node.width, pan.x, width) || !within(node.y, node.height, pan.y, height)) {
      const next = zoom < READABLE_ZOOM ? 0.9 : zoom;
      this.moved = true;
      this.move(next, width / 2 - node.x * next, height / 2 - node.y * next);
    }
  }

  private resized(): void {
    const least = this.layout.nodes.length <= SMALL_GRAPH ? READABLE_ZOOM : LEAST_ZOOM;
    if (!this.moved) {
      const zoom = clamp(this.element.clientWidth / this.layout.width, READABLE_ZOOM, 1);
      const height = `${Math.ceil(clamp(this.layout.height * zoom + 16, LOWEST, TALLEST))}px`;
      // Changing an element's size from its own resize observer is reported as an error.
      requestAnimationFrame(() => {
        if (this.element.clientWidth) {
          this.element.style.height = height;
          this.fit(least);
        }
      });
    }
    this.cy?.resize();
    if (this.theme !== document.body.dataset.jpThemeName) {
      this.paint();
    }
    if (this.model && !this.starting) {
      this.starting = true;
      this.start(this.model).catch(error => console.warn('The graph is drawn without ipycytoscape.', error));
    }
  }

  private async start(id: string): Promise<void> {
    const manager = this.link.connection.model.widget_manager as unknown as Manager;
    const model = await manager.get_model(id);
    if (!model.get('graph')) {
      throw new Error('Its extension is not installed where JupyterLab is.');
    }
    const view = await manager.create_view(model);
    this.element.prepend(view.el);
    view.trigger('displayed');
    await view.displayed;
    const cy = (this.cy = view.cytoscape_obj);
    this.link.signal.addEventListener('abort', () => {
      cy.destroy();
      view.remove();
    });
    this.populate();
    cy.viewport(this.view);
    cy.on('dragpan', () => (this.moved = true));
    cy.on('pan', () => {
      this.view = { zoom: this.view.zoom, pan: { ...cy.pan() } };
      this.placeLabels();
    });
    this.element.classList.add('drawn');
  }

  private populate(): void {
    const nodes = new Map(this.layout.nodes.map(node => [node.id, node]));
    const lines = this.labels.querySelectorAll<SVGElement>('.td-edge');
    const opacity = (shape?: SVGElement) => Number(shape?.style.opacity || 1);
    this.cy?.elements().remove();
    this.cy?.add([
      ...this.layout.boxes.map(box => ({
        classes: 'box',
        data: { shape: box },
        position: { x: box.x + box.width / 2, y: box.y + box.height / 2 }
      })),
      ...this.layout.nodes.map(node => ({
        classes: 'member',
        data: { id: node.id, opacity: opacity(this.shapes.get(node.id)), shape: node },
        position: { x: node.x, y: node.y }
      })),
      ...this.layout.edges.map(({ source, target, kind, points }, index) => ({
        data: { id: `e:${index}`, source, target, kind, opacity: opacity(lines[index]), ...curve(points, nodes.get(source) as Node, nodes.get(target) as Node) }
      }))
    ]);
    this.paint();
  }

  /** A canvas cannot use CSS variables, so it takes each colour from the picture. */
  private paint(): void {
    if (!this.cy || !this.element.isConnected) {
      return;
    }
    this.theme = document.body.dataset.jpThemeName;
    const shape = (element: { data(key: string): Node }) => element.data('shape');
    const rect = (element: { data(key: string): Node }) => this.shapes.get(shape(element).id)?.querySelector('rect') as SVGRectElement;
    const line = getComputedStyle(this.labels.querySelector('.td-edge path') ?? this.labels).stroke;
    const styles: Record<string, object> = {
      core: { 'active-bg-opacity': 0 },
      node: { width: 'data(shape.width)', height: 'data(shape.height)', 'border-width': 1, events: 'no' },
      '.box': {
        shape: 'round-rectangle',
        'z-compound-depth': 'bottom',
        'background-color': '#888',
        'background-opacity': 0.06,
        'border-color': '#888',
        'border-opacity': 0.25
      },
      '.member': {
        shape: 'polygon',
        'shape-polygon-points': (each: never) => outline(shape(each), rect(each).rx.baseVal.value),
        opacity: 'data(opacity)',
        'background-color': (each: never) => getComputedStyle(rect(each)).fill,
        'border-color': (each: never) => getComputedStyle(rect(each)).stroke,
        'border-style': (each: never) => (getComputedStyle(rect(each)).strokeDasharray === 'none' ? 'solid' : 'dashed')
      },
      edge: {
        'curve-style': 'unbundled-bezier',
        'edge-distances': 'node-position',
        'control-point-weights': 'data(weights)',
        'control-point-distances': 'data(distances)',
        'source-endpoint': 'data(start)',
        'target-endpoint': 'data(end)',
        'target-arrow-shape': 'triangle',
        'arrow-scale': 0.75,
        width: 1.25,
        opacity: 'data(opacity)',
        events: 'no',
        ...(line !== 'none' && { 'line-color': line, 'target-arrow-color': line })
      },
      'edge[kind = "reads"]': { 'line-style': 'dashed', 'line-dash-pattern': [4, 3] }
    };
    this.cy.style(Object.entries(styles).map(([selector, style]) => ({ selector, style })));
  }

  private wheel(event: WheelEvent): void {
    event.stopPropagation();
    if (event.ctrlKey || event.metaKey) {
      const { left, top } = this.element.getBoundingClientRect();
      this.zoomBy(Math.exp(-clamp(event.deltaY, -30, 30) / 120), event.clientX - left, event.clientY - top);
    } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      this.moved = true;
      this.move(this.view.zoom, this.view.pan.x - event.deltaX, this.view.pan.y);
    } else {
      return;
    }
    event.preventDefault();
  }

  private move(zoom: number, x: number, y: number): void {
    this.view = { zoom, pan: { x, y } };
    this.cy?.viewport(this.view);
    this.placeLabels();
  }

  private placeLabels(): void {
    const { zoom, pan } = this.view;
    this.labels.style.transform = `translate(${pan.x}px, ${pan.y}px) scale(${zoom})`;
  }
}

/** Cytoscape gives control points along and across the line between two centres. */
function curve(points: Point[], source: Node, target: Node): object {
  const [dx, dy] = [target.x - source.x, target.y - source.y];
  const length = Math.hypot(dx, dy);
  const controls = points.slice(1, -1).map(([x, y]) => [x - source.x, y - source.y]);
  const offset = ([x, y]: Point, node: Node) => `${x - node.x}px ${y - node.y}px`;
  return {
    weights: controls.map(([x, y]) => (x * dx + y * dy) / length ** 2),
    distances: controls.map(([x, y]) => (y * dx - x * dy) / length),
    start: offset(points[0], source),
    end: offset(points[points.length - 1], target)
  };
}

/** A rounded rectangle as a polygon from -1 to 1, since Cytoscape's own has one fixed radius. */
function outline({ width, height }: Node, radius: number): number[] {
  const steps = radius > 8 ? 10 : 3;
  const [rx, ry] = [(2 * radius) / width, (2 * radius) / height];
  return [[1, 1], [-1, 1], [-1, -1], [1, -1]].flatMap(([x, y], corner) =>
    Array.from({ length: steps + 1 }, (_, step) => {
      const angle = ((corner + step / steps) * Math.PI) / 2;
      return [clamp(x * (1 - rx) + rx * Math.cos(angle), -1, 1), clamp(y * (1 - ry) + ry * Math.sin(angle), -1, 1)];
    }).flat()
  );
}
