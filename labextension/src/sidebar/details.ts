import { messageOf } from '../api';

export interface Detail<T> {
  value?: T;
  error?: string;
}

/** What open rows have fetched. Each keeps its last answer until the next one arrives. */
export class Details {
  private readonly known = new Map<string, Detail<unknown> & { stamp: string }>();

  constructor(private readonly onArrival: () => void) {}

  /** It is fetched again when `stamp` changes. */
  get<T>(key: string, stamp: string, fetch: () => Promise<T>): Detail<T> {
    const before = this.known.get(key);
    if (before?.stamp !== stamp) {
      const asked = { ...before, stamp };
      this.known.set(key, asked);
      const arrive = (detail: Detail<T>) => {
        if (this.known.get(key) === asked) {
          this.known.set(key, { ...detail, stamp });
          this.onArrival();
        }
      };
      fetch().then(
        value => arrive({ value }),
        error => arrive({ error: messageOf(error) })
      );
    }
    return (before ?? {}) as Detail<T>;
  }

  clear(): void {
    this.known.clear();
  }
}
