/** The kernel's layout of a graph, and its shapes in Cytoscape's terms. */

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

/** Cytoscape gives control points along and across the line between two centres. */
export function curve(points: Point[], source: Node, target: Node): object {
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
export function outline({ width, height }: Node, radius: number): number[] {
  const steps = radius > 8 ? 10 : 3;
  const [rx, ry] = [(2 * radius) / width, (2 * radius) / height];
  return [
    [1, 1],
    [-1, 1],
    [-1, -1],
    [1, -1]
  ].flatMap(([x, y], corner) =>
    Array.from({ length: steps + 1 }, (_, step) => {
      const angle = ((corner + step / steps) * Math.PI) / 2;
      return [
        clamp(x * (1 - rx) + rx * Math.cos(angle), -1, 1),
        clamp(y * (1 - ry) + ry * Math.sin(angle), -1, 1)
      ];
    }).flat()
  );
}
