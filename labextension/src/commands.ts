export const COMMANDS = {
  insert: (template: string) => `tabsdata-lab:insert-${template}`,
  refresh: 'tabsdata-lab:refresh',
  sidebar: 'tabsdata-lab:show-sidebar',
  tutorials: 'tabsdata-lab:open-tutorials'
};
