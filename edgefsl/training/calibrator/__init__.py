"""Training the calibrator of the open-set score (`edgefsl.matchers.calibrator`) on episodes of many kinds."""
