/** SQL highlighting for `%%td_sql` cells, which comes and goes as the first line is typed. */
import { SQLDialect } from '@codemirror/lang-sql';
import { Compartment, EditorState, type Extension, Prec, type Text } from '@codemirror/state';

// The stock dialects colour everyday column names, such as `name` and `value`, as keywords.
const DUCKDB = SQLDialect.define({
  keywords:
    'all and anti any array as asc asof at between by case cast collate columns cross cube ' +
    'current desc describe distinct else end escape except exclude exists filter first following ' +
    'from full glob group grouping having ilike in inner intersect interval into is join lambda ' +
    'last lateral left like limit materialized natural not nulls offset on or order outer over ' +
    'partition pivot positional preceding qualify range recursive rename replace right rollup ' +
    'row rows sample select semi sets similar summarize then to try_cast unbounded union unpivot ' +
    'using values when where window with',
  types:
    'bigint blob boolean date decimal double float hugeint int integer json numeric real ' +
    'smallint struct text time timestamp timestamptz tinyint ubigint uuid varchar',
  doubleDollarQuotedStrings: true,
  specialVar: '?$'
});

const SQL = Prec.highest(DUCKDB.language);
const MAGIC = /^\s*%%td_sql\b/;

const isSql = (text: Text) => MAGIC.test(text.sliceString(0, 200));

export function sqlCells(source: string): Extension {
  const language = new Compartment();
  return [
    language.of(MAGIC.test(source) ? SQL : []),
    EditorState.transactionExtender.of(change => {
      const wanted = isSql(change.newDoc);
      return wanted === (language.get(change.startState) === SQL)
        ? null
        : { effects: language.reconfigure(wanted ? SQL : []) };
    })
  ];
}
