"""LongBench, LongBench-E, LongBench v2 and InfiniteBench: samples, prompts, metrics and official files.

`python longbench/eval.py` puts this folder first on the import path, so no module here may share its name with a
dependency or a standard module.
"""
