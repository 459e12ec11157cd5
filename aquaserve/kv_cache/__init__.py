"""The forms of the cache, their memory plan and the calibration bundle."""
