/**
 * The graph's surface. ipycytoscape draws the shapes and edges, and pans. The kernel's picture lies
 * over it for the labels, which stay sharp and can take the focus. Where ipycytoscape's browser half
 * is missing, the picture shows its own shapes and edges.
 */

import type { Link } from './connection';
import { div, fill, picture } from './dom';
import { clamp } from './format';
import { curve, type Layout, type Node, outline } from './geometry';

interface Cytoscape {
  add(elements: object[]): void;
  batch(changes: () => void): void;
  destroy(): void;
  elements(): { remove(): void };
  getElementById(id: string): { data(key: string, value: unknown): void };
  on(event: string, handler: () => void): void;
  pan(): { x: number; y: number };
  resize(): void;
  width(): number;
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
  get_model(id: string): Promise<unknown>;
  create_view(model: unknown): Promise<CytoscapeView>;
}

const [LEAST_ZOOM, MOST_ZOOM, READABLE_ZOOM, FAR_ZOOM] = [0.02, 2, 0.62, 0.35];
const [LOWEST, TALLEST, SPARE] = [130, 460, 24];
const SMALL_GRAPH = 40;
const DIMMED = 0.35;

export class Canvas {
  readonly element = div('stage');
  readonly shapes = new Map<string, SVGElement>();
  private readonly labels = div('labels stateful');
  private layout: Layout = { nodes: [], edges: [], boxes: [], width: 1, height: 1 };
  private cy?: Cytoscape;
  private revealed?: string;
  private starting = false;
  private view = { zoom: 1, pan: { x: 0, y: 0 } };
  private moved = false;
  private width = 0;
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

  show(layout: Layout, source: string): void {
    const same = layout.width === this.layout.width && layout.height === this.layout.height;
    this.layout = layout;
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
      this.layout.edges.forEach((edge, index) =>
        set(lines[index], `e:${index}`, lit(edge.source, edge.target))
      );
    };
    return this.cy ? this.cy.batch(all) : all();
  }

  fit(least = LEAST_ZOOM): void {
    const { clientWidth: width, clientHeight: height } = this.element;
    const zoom = clamp(Math.min(width / this.layout.width, (height - SPARE) / this.layout.height), least, 1);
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
    this.revealed = node.id;
    const { clientWidth: width, clientHeight: height } = this.element;
    const { zoom, pan } = this.view;
    const within = (centre: number, size: number, start: number, room: number) =>
      start + (centre - size / 2) * zoom >= 0 && start + (centre + size / 2) * zoom <= room;
    if (
      zoom < READABLE_ZOOM ||
      !within(node.x, node.width, pan.x, width) ||
      !within(node.y, node.height, pan.y, height)
    ) {
      const next = zoom < READABLE_ZOOM ? 0.9 : zoom;
      this.moved = true;
      // As near the middle as it can be without leaving an empty margin.
      const start = (centre: number, size: number, room: number) =>
        size * next < room
          ? (room - size * next) / 2
          : clamp(room / 2 - centre * next, room - size * next, 0);
      this.move(next, start(node.x, this.layout.width, width), start(node.y, this.layout.height, height));
    }
  }

  private resized(): void {
    this.moved &&= this.element.clientWidth === this.width;
    this.width = this.element.clientWidth;
    const least = this.layout.nodes.length <= SMALL_GRAPH ? READABLE_ZOOM : LEAST_ZOOM;
    if (!this.moved) {
      const zoom = clamp(
        this.element.clientWidth / this.layout.width,
        least === READABLE_ZOOM ? least : FAR_ZOOM,
        1
      );
      const height = `${Math.ceil(clamp(this.layout.height * zoom + SPARE, LOWEST, TALLEST))}px`;
      // Changing an element's size from its own resize observer is reported as an error.
      requestAnimationFrame(() => {
        if (this.element.clientWidth) {
          this.element.style.height = height;
          this.fit(least);
          const node = this.layout.nodes.find(each => each.id === this.revealed);
          if (node) {
            this.reveal(node);
          }
        }
      });
    }
    this.cy?.resize();
    if (this.theme !== document.body.dataset.jpThemeName) {
      this.paint();
    }
    if (!this.starting) {
      this.starting = true;
      this.start().catch(error => console.warn('The graph is drawn without ipycytoscape.', error));
    }
  }

  private async start(): Promise<void> {
    const id = (await this.link.connection.request(this.link.id, 'canvas')) as string;
    const manager = this.link.connection.model.widget_manager as unknown as Manager;
    const model = await manager.get_model(id);
    const view = await manager.create_view(model);
    // In place of a view that it cannot make, the manager gives one that shows an error.
    if (!('init_render' in view)) {
      throw new Error('Its extension is not installed where JupyterLab is.');
    }
    this.element.prepend(view.el);
    view.trigger('displayed');
    await view.displayed;
    const cy = (this.cy = view.cytoscape_obj);
    this.link.signal.addEventListener('abort', () => {
      cy.destroy();
      view.remove();
    });
    cy.viewport(this.view);
    this.populate();
    cy.on('dragpan', () => (this.moved = true));
    cy.on('pan', () => {
      this.view = { zoom: this.view.zoom, pan: { ...cy.pan() } };
      this.placeLabels();
    });
    // Resizing clears the canvas. Until it is drawn again, the picture stands in.
    cy.on('resize', () => this.element.classList.remove('drawn'));
    cy.on('render', () => {
      // A change of theme hides the page too briefly for a resize observer, and Cytoscape may measure it then.
      if (!this.element.classList.toggle('drawn', cy.width() > 0)) {
        window.setTimeout(() => this.element.clientWidth && cy.resize(), 100);
      }
    });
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
        data: { id: node.id, opacity: opacity(this.shapes.get(node.id)), shape: node },
        position: { x: node.x, y: node.y }
      })),
      ...this.layout.edges.map(({ source, target, kind, points }, index) => ({
        data: {
          id: `e:${index}`,
          source,
          target,
          kind,
          opacity: opacity(lines[index]),
          ...curve(points, nodes.get(source) as Node, nodes.get(target) as Node)
        }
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
    // Without this class, no node is shown as hovered, selected or far away.
    this.labels.classList.remove('stateful');
    const looks = this.layout.nodes.map(node => {
      const rect = this.shapes.get(node.id)?.querySelector('rect') as SVGRectElement;
      const { fill, stroke, strokeDasharray } = getComputedStyle(rect);
      const border = strokeDasharray === 'none' ? 'solid' : 'dashed';
      return { id: node.id, fill, stroke, border, outline: outline(node, rect.rx.baseVal.value) };
    });
    this.labels.classList.add('stateful');
    this.cy.batch(() => looks.forEach(look => this.cy?.getElementById(look.id).data('look', look)));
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
      'node[look]': {
        shape: 'polygon',
        'shape-polygon-points': 'data(look.outline)',
        opacity: 'data(opacity)',
        'background-color': 'data(look.fill)',
        'border-color': 'data(look.stroke)',
        'border-style': 'data(look.border)'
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
    this.labels.classList.toggle('far', zoom < FAR_ZOOM);
    this.labels.style.setProperty('--zoom', String(zoom < FAR_ZOOM ? zoom : 1));
  }
}
