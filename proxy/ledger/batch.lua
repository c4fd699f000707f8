-- Runs a leader's commands, if it still leads.
-- KEYS are the lock, the leases and the stream of admissions. ARGV is the token, the lock's time,
-- and whether the commands need Redis to have room; then for each command its number of words
-- (negative if its result is wanted) and the words. Returns whether Redis is full, and then the
-- results.
--
-- A command that is a function in `ops` gets the indexes of its first and last argument. It
-- returns its result, and may add how many of the following commands to skip.
local ADMISSIONS_KEPT = '10000'

local full = 0
if ARGV[1] ~= '' then
  if redis.call('GET', KEYS[1]) ~= ARGV[1] then
    return redis.error_reply('the lock has passed to another scheduler, or has been deleted')
  end
  local refusal = redis.pcall('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]).err
  if refusal and (ARGV[3] == 'needs room' or not string.find(refusal, 'OOM')) then
    return redis.error_reply(refusal)
  elseif refusal then
    -- This write takes no memory, and a script that has written once may go on.
    redis.call('PEXPIRE', KEYS[1], ARGV[2])
    full = 1
  end
end

-- find COUNT KEY... FIELD...: the key and value of each of the fields in each of the hashes.
function ops.find(first, last)
  local found, fields = {}, first + ARGV[first] + 1
  for key = first + 1, fields - 1 do
    for _, value in ipairs(redis.call('HMGET', ARGV[key], unpack(ARGV, fields, last))) do
      if value then
        found[#found + 1] = { ARGV[key], value }
      end
    end
  end
  return found
end

-- admit ID LEASE NAME QUEUE REQUEST MEMORY HOST WORKER WAIT
function ops.admit(first, last)
  local id, lease, name, queue, request, memory, host, worker, wait = unpack(ARGV, first, last)
  redis.call('HSET', KEYS[2], id, lease)
  redis.call('XADD', KEYS[3], 'MAXLEN', '~', ADMISSIONS_KEPT, '*', 'id', id, 'name', name,
    'queue', queue, 'request', request, 'memory', memory, 'host', host, 'worker', worker,
    'wait', wait)
end

local results, at, last, skip = { full }, 4, #ARGV, 0
while at <= last do
  local count = tonumber(ARGV[at])
  local stop = at + math.abs(count)
  local op, result = ops[ARGV[at + 1]], false
  if skip > 0 then
    skip = skip - 1
  elseif op then
    result, skip = op(at + 2, stop)
    skip = skip or 0
  else
    result = redis.call(unpack(ARGV, at + 1, stop))
  end
  if count < 0 then
    results[#results + 1] = result or false
  end
  at = stop + 1
end
return results
