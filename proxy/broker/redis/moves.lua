-- The Redis broker's commands, run within the leader's fenced script (see ledger/batch.lua).
-- Lists fill at the left and empty at the right, as kombu's do.
--
-- In hold, delay and parked a message is wrapped: its ticket, a line with the offset of the end of
-- its headers, and the message.
local READ_BYTES = 2000000

-- The last step of a read may go this much further. A hand that took longer to move than the lock
-- lasts would end every term.
local SLACK_BYTES = 8000000

local function unwrap(wrapped)
  local ticket_end = string.find(wrapped, '\n', 1, true)
  local offset, message_start = string.match(wrapped, '^(%d+)[^\n]*\n()', ticket_end + 1)
  return string.sub(wrapped, message_start), offset
end

-- Python keeps the last of two equal keys, so a header is set by adding it at the end.
local function with_headers(message, offset, headers)
  if headers == '' then return message end
  offset = tonumber(offset)
  local added = string.sub(headers, 2, -2)
  if offset == 0 then
    offset = #message
    while string.sub(message, offset, offset) ~= '}' do offset = offset - 1 end
    offset, added = offset - 1, '"headers": ' .. headers
  end
  local last = offset
  while string.find(string.sub(message, last, last), '%s') do last = last - 1 end
  local comma = string.sub(message, last, last) == '{' and '' or ', '
  return string.sub(message, 1, offset) .. comma .. added .. string.sub(message, offset + 1)
end

-- The arguments from `at`: the key ("" to discard), the due time ("" for a list), the wrapping
-- ("" for none), and the headers to set.
local function deliver(at, message, offset)
  local key, due = ARGV[at], ARGV[at + 1]
  if key == '' then return end
  message = with_headers(message, offset, ARGV[at + 3])
  if ARGV[at + 2] ~= '' then message = ARGV[at + 2] .. message end
  if due == '' then redis.call('LPUSH', key, message) else redis.call('ZADD', key, due, message) end
end

-- Call `visit` on up to `most` elements, oldest first, in growing steps, so that large messages
-- stop it early. Returns how many it has visited, and the bytes that may still be read.
local function read_oldest(fetch, most, bytes, visit)
  local count, step = 0, 4
  while count < most and bytes > 0 do
    step = math.min(step, most - count)
    local found = fetch(count, step)
    for i = #found, 1, -1 do
      visit(found[i])
      count, bytes = count + 1, bytes - #found[i]
      if bytes < -SLACK_BYTES then break end
    end
    if #found < step then break end
    step = step * 4
  end
  return count, bytes
end

local function list_reader(key)
  return function(skip, count) return redis.call('LRANGE', key, -skip - count, -skip - 1) end
end

local function due_reader(key, due)
  return function(skip, count)
    local found, reversed = redis.call('ZRANGEBYSCORE', key, '-inf', due, 'LIMIT', skip, count), {}
    for i = 1, #found do reversed[i] = found[#found + 1 - i] end
    return reversed
  end
end

-- take HAND COUNTS MOST [KEY ORIGINAL SOURCE DUE LEFT]...: move messages from the sources to the
-- list HAND, as pairs of source and message, and return them; and how many each source has left.
-- DUE is "" for a list. LEFT is how many to take at most, "all" that are there now, or "any".
-- What a failed term left in HAND comes first, alone.
function ops.take(first, last)
  local hand, counts = ARGV[first], ARGV[first + 1]
  local pairs_, lefts = redis.call('LRANGE', hand, 0, -1), {}
  if #pairs_ > 0 then return { pairs_, lefts } end
  local room, bytes = tonumber(ARGV[first + 2]), READ_BYTES
  for at = first + 3, last, 5 do
    local key, source, due = ARGV[at], ARGV[at + 2], ARGV[at + 3]
    local length = redis.pcall(due == '' and 'LLEN' or 'ZCARD', key)
    local left = type(length) == 'number' and math.min(tonumber(ARGV[at + 4]) or length, length) or 0
    local most, count = math.min(left, ARGV[at + 4] == 'any' and room or math.floor(room / 2)), 0
    if most > 0 then
      count, bytes = read_oldest(due == '' and list_reader(key) or due_reader(key, due), most, bytes,
        function(message)
          pairs_[#pairs_ + 1] = source
          pairs_[#pairs_ + 1] = message
        end)
    end
    if count > 0 then
      redis.call('RPUSH', hand, unpack(pairs_, #pairs_ - 2 * count + 1))
      redis.call('HINCRBY', counts, ARGV[at + 1], count)
      if due == '' then
        redis.call('LTRIM', key, 0, -count - 1)
      else
        redis.call('ZREMRANGEBYRANK', key, 0, count - 1)
      end
      room = room - count
    end
    local rest_is_not_due = count < most and bytes > 0
    lefts[#lefts + 1] = rest_is_not_due and 0 or left - count
  end
  return { pairs_, lefts }
end

-- grasp HAND, then for each message in turn put SKIP OFFSET and deliver's arguments, where SKIP is
-- the length of its wrapping; then HAND is deleted, all in one script.
local in_hand, next_in_hand

function ops.grasp(first)
  in_hand, next_in_hand = redis.call('LRANGE', ARGV[first], 0, -1), 2
end

function ops.put(first)
  local message = in_hand[next_in_hand]
  next_in_hand = next_in_hand + 2
  if not message then return end
  if ARGV[first] ~= '0' then message = string.sub(message, ARGV[first] + 1) end
  deliver(first + 2, message, ARGV[first + 1])
end

-- head KEY TICKET COMMANDS and deliver's arguments, where the wrapping is only the new ticket.
-- Returns 1; or TICKET if the head has another, and then skips the COMMANDS that follow.
function ops.head(first)
  local key, ticket = ARGV[first], ARGV[first + 1]
  local wrapped = redis.call('LINDEX', key, -1)
  if not wrapped or string.sub(wrapped, 1, #ticket + 1) ~= ticket .. '\n' then
    return ticket, tonumber(ARGV[first + 2])
  end
  local message, offset = unwrap(wrapped)
  if ARGV[first + 5] ~= '' then
    ARGV[first + 5] = ARGV[first + 5] .. string.sub(wrapped, #ticket + 1, #wrapped - #message)
  end
  deliver(first + 3, message, offset)
  redis.call('LTRIM', key, 0, -2)
  return 1
end

-- peek KEY COUNT: the length, and the first tickets.
function ops.peek(first)
  local result = { redis.call('LLEN', ARGV[first]) }
  read_oldest(list_reader(ARGV[first]), tonumber(ARGV[first + 1]), READ_BYTES, function(wrapped)
    result[#result + 1] = string.sub(wrapped, 1, (string.find(wrapped, '\n', 1, true) or 0) - 1)
  end)
  return result
end

-- slots SLOTS QUEUE START SUFFIX...: the length of each hold slot, over its priorities' keys.
function ops.slots(first, last)
  local queue, lengths = ARGV[first + 1], {}
  for slot = 0, (redis.call('HGET', ARGV[first], queue) or 0) - 1 do
    lengths[slot + 1] = 0
    for at = first + 3, last do
      local key = ARGV[first + 2] .. slot .. '.' .. queue .. ARGV[at]
      lengths[slot + 1] = lengths[slot + 1] + redis.call('LLEN', key)
    end
  end
  return lengths
end
