# SimCalKV's sweep: 10% to 90% of the cache removed, in steps of 10%. Its baselines are stand-ins for those methods.
methods: [simcalkv, simcalkv_keepkv, simcalkv_cam, simcalkv_pyramidinfer]
suites:
  - suite: summarize
    dataset: cnn_dailymail
    num_samples: 100
    ratios: [1.111, 1.25, 1.428, 1.666, 2, 2.5, 3.333, 5, 10]
