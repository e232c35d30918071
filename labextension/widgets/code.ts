/** Source code and logs. */

import { type Child, h, span } from './dom';

export interface Log {
  text: string;
  cut: boolean;
}

const KEYWORDS =
  'and as class def elif else except finally for from if import in is lambda not or raise return try while with yield ' +
  'None True False SELECT FROM WHERE GROUP ORDER BY JOIN ON USING AS AND OR WITH HAVING LIMIT';
const TOKENS = new RegExp(
  [
    /(?<comment>#.*)/,
    /(?<string>"""[^]*?"""|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')/,
    /(?<number>\b\d[\d_.]*)/,
    new RegExp(`(?<keyword>\\b(?:${KEYWORDS.replaceAll(' ', '|')})\\b)`)
  ]
    .map(pattern => pattern.source)
    .join('|'),
  'g'
);

export function code(source: string): HTMLElement {
  const element = h('pre', { class: 'code', tabindex: 0 });
  let end = 0;
  for (const match of source.matchAll(TOKENS)) {
    const kind = Object.entries(match.groups ?? {}).find(([, text]) => text)?.[0];
    element.append(source.slice(end, match.index), span(`token-${kind}`, match[0]));
    end = match.index + match[0].length;
  }
  element.append(source.slice(end).trimEnd());
  return element;
}

/** A traceback, with the line that raised it picked out. */
export function traceback(text: string): HTMLElement {
  const lines = text.trimEnd().split('\n');
  const frame = lines.findLastIndex(line => /^\s+(File "|Cell ).*line \d+/.test(line));
  const raised = frame >= 0 && lines[frame + 1]?.startsWith('    ') ? frame + 1 : -1;
  const children: Child[] = lines.map((line, index) =>
    index === raised ? h('mark', {}, line) : `${line}\n`
  );
  return h('pre', { class: 'traceback', tabindex: 0 }, ...children);
}
