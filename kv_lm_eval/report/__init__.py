"""Terminal tables, Excel workbooks, text formats and plots, made from scored studies."""

from kv_lm_eval.report.publish import print_tables, report_store, write_reports, write_table_json

__all__ = ["print_tables", "report_store", "write_reports", "write_table_json"]
