# Only Huawei's compiler can parse a launch, so it is rewritten before g++ sees it.
s/(\w+)<<<(\w+), 0, (\w+)>>>\(/MODEL_LAUNCH(\1, \2, \3, /
