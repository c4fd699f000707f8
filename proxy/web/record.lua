-- Add a sample to a ring of history (lib/stats/history.h). Any number of processes may offer
-- samples: those of one step merge, and one that is not the newest is ignored.
-- KEYS: the ring. ARGV: the sample, the step in seconds, the ring's length in samples.
local ring, sample = KEYS[1], cjson.decode(ARGV[1])
local step, length = tonumber(ARGV[2]), tonumber(ARGV[3])
local CLOCK_SKEW = 60

local function newest()
  local text = redis.call('LINDEX', ring, -1)
  return text and cjson.decode(text)
end

-- What a clock that ran ahead wrote must not shut out the present.
local last = newest()
while last and last.time > sample.time + CLOCK_SKEW do
  redis.call('RPOP', ring)
  last = newest()
end

if last and last.time >= sample.time then
  return
end
if last and math.floor(last.time / step) == math.floor(sample.time / step) then
  for name, level in pairs(last.levels) do
    sample.levels[name] = math.max(level, sample.levels[name] or level)
  end
  redis.call('LSET', ring, -1, cjson.encode(sample))
else
  redis.call('RPUSH', ring, cjson.encode(sample))
  redis.call('LTRIM', ring, -length, -1)
end
redis.call('EXPIRE', ring, step * length)
