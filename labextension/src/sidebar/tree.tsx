/** A tree with one tab stop and the usual arrow keys. A click acts, and the caret expands. */
import { caretRightIcon, classes, type LabIcon } from '@jupyterlab/ui-components';
import React, { useState } from 'react';

export interface Action {
  label: string;
  /** With no icon it is a button with words, always in view. */
  icon?: LabIcon;
  text?: string;
  disabled?: boolean;
  run: () => void;
}

export interface Row {
  key: string;
  label: string;
  /** `heading` and `note` are set apart from the names in the lab. */
  look?: 'heading' | 'note' | 'muted';
  icon?: LabIcon;
  status?: string;
  prefix?: string;
  badges?: string[];
  detail?: string;
  tooltip?: string;
  fraction?: number;
  actions?: Action[];
  run?: () => void;
  /** Called only while it is open, so that it may start a request. */
  children?: () => Row[];
  startsOpen?: boolean;
}

interface Placed {
  row: Row;
  id: string;
  parent?: Placed;
  level: number;
  open?: boolean;
}

function flatten(rows: Row[], toggled: ReadonlyMap<string, boolean>, parent?: Placed): Placed[] {
  return rows.flatMap(row => {
    const id = `${parent?.id ?? ''}\n${row.key}`;
    const open = row.children && (toggled.get(id) ?? row.startsOpen ?? false);
    const placed = { row, id, parent, level: (parent?.level ?? 0) + 1, open };
    return [placed, ...(open && row.children ? flatten(row.children(), toggled, placed) : [])];
  });
}

export function Tree({ label, rows }: { label: string; rows: Row[] }): React.ReactElement {
  const [toggled, setToggled] = useState<ReadonlyMap<string, boolean>>(new Map());
  const [focused, setFocused] = useState('');
  const items = flatten(rows, toggled);
  const current = items.find(item => item.id === focused) ?? items[0];
  const toggle = (item: Placed) => setToggled(new Map(toggled).set(item.id, !item.open));
  const activate = (item: Placed) =>
    item.row.run ? item.row.run() : item.row.children && toggle(item);

  function onKeyDown(event: React.KeyboardEvent<HTMLElement>): void {
    const at = items.indexOf(current);
    const move = (to: number) =>
      (event.currentTarget.children[to] as HTMLElement | undefined)?.focus();
    const keys: Record<string, () => void> = {
      ArrowDown: () => move(at + 1),
      ArrowUp: () => move(at - 1),
      Home: () => move(0),
      End: () => move(items.length - 1),
      ArrowRight: () => (current.open ? move(at + 1) : current.open === false && toggle(current)),
      ArrowLeft: () =>
        current.open ? toggle(current) : move(items.indexOf(current.parent ?? current)),
      Enter: () => activate(current),
      ' ': () => activate(current)
    };
    const forButton =
      event.target instanceof HTMLButtonElement && ['Enter', ' '].includes(event.key);
    if (event.key in keys && !forButton && !(event.altKey || event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      keys[event.key]();
    }
  }

  return (
    <div className="td-Tree" role="tree" aria-label={label} onKeyDown={onKeyDown}>
      {items.map(item => (
        <div
          key={item.id}
          role="treeitem"
          aria-level={item.level}
          aria-expanded={item.open}
          aria-label={spoken(item.row)}
          className={classes('td-Row', item.row.look && `td-mod-${item.row.look}`, {
            'td-mod-clickable': Boolean(item.row.run ?? item.row.children)
          })}
          data-status={item.row.status}
          style={{ '--td-level': item.level - 1 } as React.CSSProperties}
          tabIndex={item === current ? 0 : -1}
          title={item.row.tooltip}
          onFocus={() => setFocused(item.id)}
          onClick={() => activate(item)}
        >
          <span className="td-Row-caret" onClick={item.row.children && only(() => toggle(item))}>
            {item.row.children && <caretRightIcon.react tag={null} />}
          </span>
          <Content row={item.row} tabIndex={item === current ? 0 : -1} />
        </div>
      ))}
    </div>
  );
}

function Content({ row, tabIndex }: { row: Row; tabIndex: number }): React.ReactElement {
  return (
    <>
      {row.icon && <row.icon.react tag="span" className="td-Row-icon" />}
      {row.prefix && <span className="td-Row-prefix">{row.prefix}</span>}
      <span className="td-Row-label">{row.label}</span>
      <span className={classes('td-Row-detail', { 'td-mod-status': row.detail === row.status })}>
        {row.detail}
      </span>
      {row.actions?.map(action => (
        <button
          key={action.label}
          className={action.icon ? 'td-Row-action' : 'td-Button'}
          title={action.label}
          aria-label={action.label}
          aria-disabled={action.disabled}
          tabIndex={tabIndex}
          onClick={only(action.run)}
        >
          {action.icon ? <action.icon.react tag="span" /> : action.text}
        </button>
      ))}
      {row.badges && row.badges.length > 0 && (
        <span className="td-Row-badges">
          {row.badges.map((badge, at) => (
            <span key={at}>{badge}</span>
          ))}
        </span>
      )}
      {row.fraction !== undefined && <Bar fraction={row.fraction} label={row.label} />}
    </>
  );
}

export function Bar({ fraction, label }: { fraction: number; label: string }): React.ReactElement {
  const percent = Math.round(fraction * 100);
  return (
    <span className="td-Bar" role="progressbar" aria-label={label} aria-valuenow={percent}>
      <span style={{ width: `${percent}%` }} />
    </span>
  );
}

function spoken(row: Row): string {
  const parts = [row.prefix, row.label, ...(row.badges ?? []), row.status, row.detail];
  return [...new Set(parts.filter(Boolean))].join(', ');
}

/** A handler whose click the row does not also get. */
function only(act: () => void): React.MouseEventHandler {
  return event => {
    event.stopPropagation();
    act();
  };
}
