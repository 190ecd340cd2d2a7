defaults:
  - analysis
  - grid
  - _self_

table: null # a CSV, TSV, Parquet or xlsx file to analyse instead of a study
columns: null # that table's measure columns; 'measures=[a,b]' means the same
