/** A plan that fails or is interrupted also fails its cell, which would show the same report a second time. */

import type { Link } from './connection';

/** Hides that copy on the page. The notebook still saves it, for readers with no kernel. */
export function hideEcho(link: Link, report: string): void {
  const area = (link.element.getRootNode() as ShadowRoot).host?.closest('.jp-OutputArea');
  if (!area) {
    return;
  }
  const starts = ['PlanFailed', 'KeyboardInterrupt'].map(kind => `${kind}: ${report.split('\n')[0]}`);
  const hide = () => {
    for (const output of area.querySelectorAll<HTMLElement>('.jp-OutputArea-child')) {
      if (starts.some(start => output.textContent?.startsWith(start))) {
        output.style.display = 'none';
      }
    }
  };
  const observer = new MutationObserver(hide);
  observer.observe(area, { childList: true, subtree: true });
  link.signal.addEventListener('abort', () => observer.disconnect());
  hide();
}
