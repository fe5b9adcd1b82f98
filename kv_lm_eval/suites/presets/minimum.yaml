# The least that a paper on cache compression reports.
methods: [snapkv, "pyramidkv:num_recent=32:pyramid_ratio=2", h2o, tova, streaming, mean]
methods_if_trained: [lst]
num_sink: 4
suites:
  - suite: perplexity
    dataset: wikitext2
    ratios: [2, 4, 8]
  - suite: zeroshot
    ratios: [2]
  - suite: longbench
    tasks: [narrativeqa, hotpotqa, qasper, gov_report, multifieldqa_en, 2wikimqa]
    budgets: [512, 1024, 2048]
  - suite: efficiency
    ratios: [4]
    context_lengths: [4096, 8192]
    batch_sizes: [1]
