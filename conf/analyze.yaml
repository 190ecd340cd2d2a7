defaults:
  - analysis
  - grid
  - _self_

table: null # anyone's CSV, TSV, Parquet or xlsx file, in place of a study
columns: null # the table's measure columns; `measures=[a,b]` sets this when there is a table
