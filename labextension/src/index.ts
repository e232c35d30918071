import { ILayoutRestorer, type JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, Notification } from '@jupyterlab/apputils';
import { EditorExtensionRegistry, IEditorExtensionRegistry } from '@jupyterlab/codemirror';
import { PathExt } from '@jupyterlab/coreutils';
import { IDefaultFileBrowser } from '@jupyterlab/filebrowser';
import { ILauncher } from '@jupyterlab/launcher';
import { INotebookTracker } from '@jupyterlab/notebook';
import { IStatusBar } from '@jupyterlab/statusbar';

import { Api, messageOf } from './api';
import { insertCell, TEMPLATES } from './cells';
import { COMMANDS } from './commands';
import { labIcon } from './icons';
import { LabModel } from './model';
import { Sidebar } from './sidebar/panel';
import { sqlCells } from './sql';
import { PlanStatus } from './status';

const category = 'Tabsdata Lab';

function report(error: unknown): void {
  Notification.error(messageOf(error), { autoClose: 10_000 });
}

const sidebar: JupyterFrontEndPlugin<void> = {
  id: 'tabsdata-lab:sidebar',
  description:
    "Shows the active notebook's lab in a sidebar, and its running plan in the status bar.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette, ILayoutRestorer, IStatusBar],
  activate(
    app,
    notebooks: INotebookTracker,
    palette: ICommandPalette | null,
    restorer: ILayoutRestorer | null,
    statusBar: IStatusBar | null
  ) {
    const model = new LabModel(new Api(app.serviceManager.serverSettings), notebooks);
    const panel = new Sidebar(model, {
      execute: command => void app.commands.execute(command),
      cancel: plan => void model.cancel(plan).catch(report),
      insert(source) {
        const notebook = notebooks.currentWidget;
        if (notebook) {
          app.shell.activateById(notebook.id);
          void insertCell(notebook.content, source);
        }
      }
    });
    app.shell.add(panel, 'left', { rank: 250, type: 'Tabsdata Lab' });
    restorer?.add(panel, panel.id);

    app.commands.addCommand(COMMANDS.sidebar, {
      label: 'Show the Tabsdata Lab Sidebar',
      execute: () => app.shell.activateById(panel.id)
    });
    app.commands.addCommand(COMMANDS.refresh, {
      label: 'Read the Lab Again',
      execute: () => model.refresh()
    });
    palette?.addItem({ command: COMMANDS.sidebar, category });

    statusBar?.registerStatusItem('tabsdata-lab:plan', {
      item: new PlanStatus(model, () => {
        app.shell.activateById(panel.id);
        panel.revealPlans();
      }),
      align: 'left',
      rank: 5,
      isActive: () => model.running.length > 0,
      activeStateChanged: model.changed
    });
  }
};

const templates: JupyterFrontEndPlugin<void> = {
  id: 'tabsdata-lab:templates',
  description: 'Inserts publisher, transformer, subscriber and SQL cells.',
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette],
  activate(app, notebooks: INotebookTracker, palette: ICommandPalette | null) {
    for (const [name, { title, source, placeholder }] of Object.entries(TEMPLATES)) {
      const command = COMMANDS.insert(name);
      app.commands.addCommand(command, {
        label: `Insert ${title} Cell`,
        isEnabled: () => notebooks.currentWidget !== null,
        async execute() {
          const notebook = notebooks.currentWidget;
          if (notebook) {
            app.shell.activateById(notebook.id);
            await insertCell(notebook.content, source, placeholder);
          }
        }
      });
      palette?.addItem({ command, category });
    }
  }
};

const tutorials: JupyterFrontEndPlugin<void> = {
  id: 'tabsdata-lab:tutorials',
  description: "Copies the tutorials into the user's folder, and opens the first.",
  autoStart: true,
  optional: [ILauncher, ICommandPalette, IDefaultFileBrowser],
  activate(
    app,
    launcher: ILauncher | null,
    palette: ICommandPalette | null,
    files: IDefaultFileBrowser | null
  ) {
    const command = COMMANDS.tutorials;
    app.commands.addCommand(command, {
      label: args => (args.isPalette ? 'Open the Tabsdata Lab Tutorials' : 'Tabsdata Tutorials'),
      caption: 'Copy the Tabsdata Lab tutorials into this folder, and open the first',
      icon: args => (args.isPalette ? undefined : labIcon),
      async execute(args) {
        const folder = typeof args.cwd === 'string' ? args.cwd : (files?.model.path ?? '');
        try {
          const { first } = await new Api(app.serviceManager.serverSettings).copyTutorials(folder);
          void files?.model.cd(`/${PathExt.dirname(first)}`);
          // The launcher gives up its tab to the widget that its command returns.
          return await app.commands.execute('docmanager:open', { path: first });
        } catch (error) {
          report(error);
        }
      }
    });
    // A category takes its icon from its first entry, so this one goes last.
    launcher?.add({ command, category: 'Other', rank: 1000 });
    palette?.addItem({ command, category, args: { isPalette: true } });
  }
};

const sql: JupyterFrontEndPlugin<void> = {
  id: 'tabsdata-lab:sql',
  description: 'Highlights %%td_sql cells as SQL.',
  autoStart: true,
  requires: [IEditorExtensionRegistry],
  activate(_, registry: IEditorExtensionRegistry) {
    registry.addExtension({
      name: 'tabsdata-lab:sql',
      factory: ({ model }) =>
        EditorExtensionRegistry.createImmutableExtension(sqlCells(model.sharedModel.getSource()))
    });
  }
};

export default [sidebar, templates, tutorials, sql];
