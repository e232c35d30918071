export const number = (value: number) => value.toLocaleString('en-US', { maximumFractionDigits: 2 });

export const counted = (count: number, noun: string) => `${number(count)} ${noun}${count === 1 ? '' : 's'}`;

const COMPACT = new Intl.NumberFormat('en-US', { notation: 'compact', maximumSignificantDigits: 3 });
export const compact = (value: number) => COMPACT.format(value);

export function bytes(size: number): string {
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return `${Number((size / 1000 ** power).toPrecision(3))} ${['B', 'kB', 'MB', 'GB', 'TB'][power]}`;
}

export function duration(seconds: number): string {
  if (seconds < 0.9995) {
    return `${Math.max(Math.round(seconds * 1000), 0)} ms`;
  }
  if (seconds < 59.5) {
    return `${seconds.toFixed(seconds < 9.95 ? 1 : 0)} s`;
  }
  const minutes = Math.floor(Math.round(seconds) / 60);
  return minutes < 60
    ? `${minutes} min ${Math.round(seconds) % 60} s`
    : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

const DAY = { month: 'short', day: 'numeric' } as const;
const MINUTE = { hour: '2-digit', minute: '2-digit', hourCycle: 'h23' } as const;
const TIMES = {
  full: new Intl.DateTimeFormat(undefined, { year: 'numeric', ...DAY, ...MINUTE, second: '2-digit' }),
  day: new Intl.DateTimeFormat(undefined, { year: 'numeric', ...DAY }),
  minute: new Intl.DateTimeFormat(undefined, { ...DAY, ...MINUTE }),
  second: new Intl.DateTimeFormat(undefined, { ...MINUTE, second: '2-digit' })
};

/** In the reader's time zone. */
export function moment(milliseconds: number, detail?: keyof typeof TIMES): string {
  const thisYear = new Date(milliseconds).getFullYear() === new Date().getFullYear();
  return TIMES[detail ?? (thisYear ? 'minute' : 'day')].format(milliseconds);
}

export const words = (status: string) => status.replaceAll('_', ' ');

export const clamp = (value: number, low: number, high: number) => Math.max(low, Math.min(high, value));
