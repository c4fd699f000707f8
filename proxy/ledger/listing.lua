-- ARGV: the start of the ledger's keys, how many of each state, and the states that are wanted.
-- Returns how many there are in all, and then the state and record of each that is listed.
local ledger, most = ARGV[1], tonumber(ARGV[2])
local listing, room = { 0 }, 0

local function list(state, key)
  listing[1] = listing[1] + redis.call('HLEN', key)
  local cursor = 0
  while room > 0 and cursor ~= '0' do
    local page = redis.call('HSCAN', key, cursor, 'COUNT', math.min(room, 1000))
    cursor = page[1]
    for i = 2, math.min(#page[2], 2 * room), 2 do
      listing[#listing + 1] = state
      listing[#listing + 1] = page[2][i]
    end
    room = room - #page[2] / 2
  end
end

for at = 3, #ARGV do
  room = most
  if ARGV[at] == 'held' then
    for _, line in ipairs(redis.call('HKEYS', ledger .. 'lines')) do
      list('held', ledger .. 'held:' .. line)
    end
    for _, queue in ipairs(redis.call('HKEYS', ledger .. 'queues')) do
      list('delayed', ledger .. 'delayed:' .. queue)
    end
  elseif ARGV[at] ~= '' then
    list(ARGV[at], ledger .. (ARGV[at] == 'running' and 'leases' or 'parked'))
  end
end
return listing
