# The table in docs/comparison.md. Make the checkpoints first, as that page says.
methods:
  [
    streaming, h2o, snapkv, pyramidkv, tova, knorm, keydiff, expected_attention, compactor, adakv, kvzip, kvgrad, mean,
    lst, keepkv, cam, simcalkv, simcalkv_keepkv, simcalkv_cam, simcalkv_pyramidinfer,
    recent_only:skip_layers=none, keep_low:skip_layers=none,
    keep_high:skip_layers=none, random:skip_layers=none, rkv:budget=192, rkv:budget=96, rkv:budget=48, kivi:ratio=2,
    kivi:ratio=4, kvquant:ratio=2, kvquant:ratio=4, minicache:ratio=2, palu:ratio=2, palu:ratio=4,
    palu:ratio=8:uniform=true,
  ]
ratios: [2, 4, 8]
suites:
  - suite: perplexity
    dataset: wikitext2
    seq_length: 512
    prefix_ratio: 0.75
    limit: 8
  - suite: niah
    haystack: haystack.txt
    needles: [word, number]
    context_lengths: [512]
    depth_percents: [10, 35, 60, 85]
    num_trials: 1
