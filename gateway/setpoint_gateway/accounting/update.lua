-- Applies one gateway's update, which is `Update` of store.py as JSON. Keys follow the prefix in KEYS[1]:
--   usage:DAY        the ledger. A field is a kind of count, and [tenant, model, deployment] as JSON.
--   cost:DAY         by deployment
--   days             those that have either
--   spent:PERIOD     tokens by tenant, for a day or a month
--   part:GATEWAY:DAY what one gateway has reported so far, so that only the rest is added
--   sequence:GATEWAY its last update, which shows it if the store has gone back in time
--   quota:TENANT     the allowances for each minute
--   open:TENANT      by gateway: its open requests, their tokens, and until when that holds
local update = cjson.decode(ARGV[1])
local prefix, gateway = KEYS[1], update.gateway
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local KINDS = {'requests', 'prompt_tokens', 'cached_tokens', 'output_tokens'}
local KEEP_SECONDS, LEASE_SECONDS = 45 * 86400, 5
local periods = {day = update.day, month = update.day:sub(1, 7)}

local function whole(number) return string.format('%.0f', number) end

local function record(day, tenant, names, ...)
  local part, tokens = prefix .. 'part:' .. gateway .. ':' .. day, 0
  for index, count in ipairs({...}) do
    local field = KINDS[index] .. ' ' .. names
    local added = count - (redis.call('HGET', part, field) or 0)
    if added > 0 then
      redis.call('HSET', part, field, whole(count))
      redis.call('HINCRBY', prefix .. 'usage:' .. day, field, whole(added))
      if index == 2 or index == 4 then tokens = tokens + added end
    end
  end
  redis.call('EXPIRE', part, KEEP_SECONDS)
  redis.call('SADD', prefix .. 'days', day)
  for _, period in ipairs({day, day:sub(1, 7)}) do
    redis.call('HINCRBY', prefix .. 'spent:' .. period, tenant, whole(tokens))
    redis.call('EXPIRE', prefix .. 'spent:' .. period, KEEP_SECONDS)
  end
end

-- Every gateway reports the price, so each pays only for the time that no other has.
local function accrue(deployment, price)
  local unpaid = now - (redis.call('HGET', prefix .. 'priced', deployment) or 0)
  redis.call('HSET', prefix .. 'priced', deployment, string.format('%.6f', now))
  local cost = price * math.max(0, math.min(unpaid, update.seconds))
  redis.call('HINCRBYFLOAT', prefix .. 'cost:' .. update.day, deployment, string.format('%.12f', cost))
  redis.call('SADD', prefix .. 'days', update.day)
end

local function at_other_gateways(key)
  local entries, open, pending = redis.call('HGETALL', key), 0, 0
  for index = 1, #entries, 2 do
    local theirs = cjson.decode(entries[index + 1])
    if theirs[3] < now then
      redis.call('HDEL', key, entries[index])
    elseif entries[index] ~= gateway then
      open, pending = open + theirs[1], pending + theirs[2]
    end
  end
  return open, pending
end

-- As quota.py does. A lower limit makes no debt of what was within the old one.
local function allowance(saved, per_minute)
  if not (saved and per_minute) then return 0 end
  local spent, as_of, limit = unpack(cjson.decode(saved))
  spent = math.max(0, spent - math.max(0, now - as_of) * limit / 60)
  return math.min(spent, per_minute + math.max(0, spent - limit))
end

local function judge(tenant)
  local limits, open_key, quota_key = tenant.limits, prefix .. 'open:' .. tenant.name, prefix .. 'quota:' .. tenant.name
  local others_open, others_pending = at_other_gateways(open_key)
  local saved = redis.call('HMGET', quota_key, 'tokens', 'requests')
  local spent = {
    tokens = math.max(0, allowance(saved[1], limits.tokens) + tenant.tokens),
    requests = allowance(saved[2], limits.requests),
  }

  local function refusal()
    local is_nearly_spent = false
    for _, period in ipairs({'month', 'day'}) do
      if limits[period] then
        local left = limits[period] - (redis.call('HGET', prefix .. 'spent:' .. periods[period], tenant.name) or 0)
        if left <= 0 then return period, 0 end
        is_nearly_spent = is_nearly_spent or left <= others_pending + tenant.pending
      end
    end
    if is_nearly_spent then return 'pending', 0 end
    if limits.concurrency and others_open + tenant.open >= limits.concurrency then return 'concurrency', 0 end
    for _, quota in ipairs({'tokens', 'requests'}) do
      local excess = limits[quota] and spent[quota] + 1 - limits[quota] or 0
      if excess > 0 then return quota, excess * 60 / limits[quota] end
    end
    return '', 0
  end

  local refusals = {}
  for index, tokens in ipairs(tenant.asks) do
    local limit, wait = refusal()
    refusals[index] = {limit, tostring(wait)}
    if limit == '' then
      tenant.open, tenant.pending = tenant.open + 1, tenant.pending + tokens
      spent.tokens, spent.requests = spent.tokens + tokens, spent.requests + 1
    end
  end
  for quota, amount in pairs(spent) do
    if limits[quota] then redis.call('HSET', quota_key, quota, cjson.encode({amount, now, limits[quota]})) end
  end
  redis.call('HSET', open_key, gateway, cjson.encode({tenant.open, tenant.pending, now + LEASE_SECONDS}))
  redis.call('EXPIRE', quota_key, KEEP_SECONDS)
  redis.call('EXPIRE', open_key, KEEP_SECONDS)
  return {tostring(spent.tokens), tostring(spent.requests), refusals}
end

local last = tonumber(redis.call('GET', prefix .. 'sequence:' .. gateway) or 0)
redis.call('SET', prefix .. 'sequence:' .. gateway, whole(math.max(last, update.sequence)), 'EX', KEEP_SECONDS)
for _, row in ipairs(update.usage) do record(unpack(row)) end
for deployment, price in pairs(update.prices) do accrue(deployment, price) end

local verdicts, totals = {}, {}
for index, tenant in ipairs(update.standings) do verdicts[index] = judge(tenant) end
if update.wants_totals then
  for _, period in pairs(periods) do table.insert(totals, {period, redis.call('HGETALL', prefix .. 'spent:' .. period)}) end
end
return {last, verdicts, totals}
