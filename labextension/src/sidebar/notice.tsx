/** What the sidebar shows in place of a lab. */
import React from 'react';

import { COMMANDS } from '../commands';
import { labIcon } from '../icons';
import type { State } from '../model';

type Button = [label: string, command: string];
type Words = [title: string, text: string, ...buttons: Button[]];

const TUTORIALS: Button = ['Open the tutorials', COMMANDS.tutorials];
const PUBLISHER: Button = ['Insert a publisher', COMMANDS.insert('publisher')];

function wordsFor(state: State): Words | null {
  switch (state.state) {
    case 'loading':
      return null;
    case 'no-notebook':
      return [
        'No notebook is open',
        'Open one to see the tables, functions and plans of its lab.',
        TUTORIALS
      ];
    case 'absent':
    case 'ready':
      return [
        'No tables yet',
        'A publisher reads a file or a database into a versioned table. Run one, and it appears here.',
        PUBLISHER,
        TUTORIALS
      ];
    case 'unreachable':
      return ['This lab is out of reach', state.message];
    case 'error':
      return ['The lab cannot be read', state.message, ['Try again', COMMANDS.refresh]];
  }
}

export function Notice(props: {
  state: State;
  execute: (command: string) => void;
}): React.ReactElement {
  const words = wordsFor(props.state);
  if (!words) {
    return <div className="td-Notice td-mod-loading">Reading the lab…</div>;
  }
  const [title, text, ...buttons] = words;
  const { state } = props.state;
  return (
    <div className="td-Notice" data-state={state} role={state === 'error' ? 'alert' : 'status'}>
      <labIcon.react tag="span" className="td-Notice-icon" />
      <h3>{title}</h3>
      <p>{text}</p>
      {buttons.map(([label, command], at) => (
        <button
          key={command}
          className={at === 0 ? 'td-Button td-mod-primary' : 'td-Button'}
          onClick={() => props.execute(command)}
        >
          {label}
        </button>
      ))}
    </div>
  );
}
