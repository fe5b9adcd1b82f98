# The minimum preset and more. It needs a model with at least 32,768 positions.
methods: [snapkv, "pyramidkv:num_recent=32:pyramid_ratio=2", h2o, tova, streaming, mean]
methods_if_trained: [lst]
num_sink: 4
suites:
  - suite: perplexity
    dataset: wikitext2
    ratios: [2, 4, 8]
  - suite: perplexity
    dataset: c4
    ratios: [2, 4, 8]
  - suite: zeroshot
    ratios: [2]
  - suite: zeroshot
    ratios: [4, 8]
    methods: [snapkv, "pyramidkv:pyramid_ratio=2", h2o, tova, streaming, mean]
    num_recent: 8
  - suite: longbench
    tasks: [narrativeqa, qasper, multifieldqa_en, hotpotqa, 2wikimqa, musique, gov_report, qmsum, multi_news, trec,
            triviaqa, samsum, passage_count, passage_retrieval_en, lcc, repobench-p]
    budgets: [64, 128, 256, 512, 1024, 2048]
  - suite: niah
    ratios: [4]
    context_lengths: [1024, 2048, 4096, 8192, 16384, 32768]
    num_trials: 10
  - suite: ruler
    ratios: [4]
    context_lengths: [4096, 8192, 16384, 32768]
  - suite: efficiency
    ratios: [4]
    context_lengths: [2048, 4096, 8192, 16384, 32768]
    batch_sizes: [1, 4, 8, 16]
