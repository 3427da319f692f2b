"""What runs inside Redis: one Lua script for each operation.

Under the prefix are:

    meta            hash: format, secret, the log's `epoch` and `head` (how many changes it has ever had), and
                    `emptied_at` if a running proxy had to create it again
    leases          hash: each live replica's lease, as JSON
    entry:KEY       hash: expires_at, owner (the version), tags, and either value, or parts and size
    parts:NAME      list: the pieces of a large value, called upload:NAME until they are committed
    tag:TAG         sorted set: keys, by expiry
    changes         list: the end of the log, as "writer key"
    last-write:ID   the number of a process's latest write
    reserve         room that is held back for small writes while large values arrive
    full            set while small writes do not fit
"""

from mcp_task_proxy.store.formats import CHANGES_KEPT, FORMAT, KEYS_PER_PAGE, LARGE_VALUE_BYTES

PREFIX = "mcp-task-proxy:"
KEYS = (f"{PREFIX}meta", f"{PREFIX}leases")
LEASE_SECONDS = 4
UPLOAD_SECONDS = 10
RESERVE_BYTES = 1024 * 1024
PAGE_BYTES = 1024 * 1024

# Every script's ARGV begins with four facts about the calling process: its name, its secret, the end of its last lease
# (the time until which it counts as alive, or 0), and the number of its last write that is known to be committed. A
# script's own arguments start at ARGV[5].
_PRELUDE = f"""
local PREFIX, FORMAT, LEASE_MS, UPLOAD_SECONDS = '{PREFIX}', '{FORMAT}', {LEASE_SECONDS * 1000}, {UPLOAD_SECONDS}
local LARGE, PAGE_BYTES, PAGE_KEYS, CHANGES_KEPT = {LARGE_VALUE_BYTES}, {PAGE_BYTES}, {KEYS_PER_PAGE}, {CHANGES_KEPT}
local META, LEASES, LOG, FULL, RESERVE = KEYS[1], KEYS[2], PREFIX .. 'changes', PREFIX .. 'full', PREFIX .. 'reserve'
local replica, own_secret, promised, committed = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local LAST_WRITE = PREFIX .. 'last-write:' .. replica
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local now_ms = math.floor(now * 1000)

local function entry_key(key) return PREFIX .. 'entry:' .. key end
local function tag_key(tag) return PREFIX .. 'tag:' .. tag end
local function is_live(expires_at) return expires_at and tonumber(expires_at) > now end
local function json_list(items) return #items > 0 and cjson.encode(items) or '[]' end

-- Our lease, if it is live. A lease that lacks our latest renewal or write was restored from an old snapshot,
-- and counts as lost.
local function own_lease()
    local stored = redis.call('HGET', LEASES, replica)
    local lease = stored and cjson.decode(stored)
    return lease and lease.ends > now_ms and lease.ends >= promised and lease.wrote >= committed and lease
end

local function is_partial(lease)
    return promised > 0 and (not lease or now_ms < lease.settled or redis.call('EXISTS', FULL) == 1)
end

local function format_and_secret()
    if redis.call('EXISTS', META) == 0 then
        redis.call('HSET', META, 'format', FORMAT, 'secret', own_secret, 'epoch', clock[1] .. '.' .. clock[2])
        if promised > 0 then redis.call('HSET', META, 'emptied_at', clock[1]) end
    end
    return unpack(redis.call('HMGET', META, 'format', 'secret'))
end

-- Entries are returned as one JSON list and one string of values, which redis-py parses far faster than nested arrays.
local rows, values, page_bytes = {{}}, {{}}, 0
local function add_entry(key)
    local name = entry_key(key)
    local expires_at, version, tags, parts, size =
        unpack(redis.call('HMGET', name, 'expires_at', 'owner', 'tags', 'parts', 'size'))
    if not is_live(expires_at) then return false end
    size = tonumber(size) or redis.call('HSTRLEN', name, 'value')
    if size <= LARGE then
        table.insert(values, redis.call('HGET', name, 'value'))
        page_bytes = page_bytes + size
    end
    table.insert(rows, {{key, expires_at - now, tags, version, size, parts or ''}})
    return true
end
"""


def _script(body: str, *, when_full: bool = True) -> str:
    """A complete script, which runs on a full Redis only if `when_full` is set.

    The `#!lua` line makes a read-only or full Redis refuse the script before it starts, and not half way through.
    """
    return f"#!lua{' flags=allow-oom' if when_full else ''}{_PRELUDE}{body}"


OPEN = _script("return {format_and_secret()}")

EXISTS = _script("return redis.call('EXISTS', META)")

ALIVE = _script("""
local alive, leases = {}, redis.call('HGETALL', LEASES)
for i = 1, #leases, 2 do
    if cjson.decode(leases[i + 1]).ends > now_ms then table.insert(alive, leases[i]) end
end
return alive
""")

HEALTH = _script("""
local lags, leases = {}, redis.call('HGETALL', LEASES)
for i = 1, #leases, 2 do
    local lease = cjson.decode(leases[i + 1])
    if lease.ends > now_ms then lags[leases[i]] = (now_ms - (lease.beat_at or now_ms)) / 1000 end
end
local epoch, emptied_at = unpack(redis.call('HMGET', META, 'epoch', 'emptied_at'))
return cjson.encode({lags, redis.call('EXISTS', FULL) == 1, epoch or '', tonumber(emptied_at) or 0, now})
""")

LEAVE = _script("redis.call('HDEL', LEASES, replica)")

# Renews our lease (the record that this replica is alive), and lists the other replicas. ARGV[5] is our heartbeat
# count. If Redis has lost its data, a new lease is made, whose `settled` is the time until which other replicas may
# still be restoring entries. Every reply has `settled`, so the caller sees it change even if one reply is lost.
HEARTBEAT = _script("""
local format, secret = format_and_secret()
local is_older = (tonumber(format) or math.huge) < tonumber(FORMAT)
if format ~= FORMAT and not is_older then return {format, secret} end

local peers, peers_settled = {}, 0
local leases = redis.call('HGETALL', LEASES)
for i = 1, #leases, 2 do
    local name, lease = leases[i], cjson.decode(leases[i + 1])
    if lease.ends <= now_ms then
        redis.call('HDEL', LEASES, name)
    elseif lease.format ~= FORMAT then  -- A replica of an older release holds this lease.
        if is_older then return {format, secret} end
    elseif name ~= replica then
        table.insert(peers, {name, lease.beat})
        peers_settled = math.max(peers_settled, lease.settled)
    end
end
-- The upgrade. Format 1 had no log of changes, and so no epoch. No other key differs between the formats.
if is_older then redis.call('HSET', META, 'format', FORMAT, 'epoch', clock[1] .. '.' .. clock[2]) end

-- A replica's first lease replaces no lost one, so it settles only for as long as its peers are still writing back.
local lease = own_lease() or {
    settled = promised > 0 and now_ms + LEASE_MS or peers_settled,
    wrote = math.max(committed, tonumber(redis.call('GET', LAST_WRITE) or 0)),
}
if lease.beat ~= ARGV[5] then lease.beat_at = now_ms end
lease.ends, lease.beat, lease.format = now_ms + LEASE_MS, ARGV[5], FORMAT
redis.call('HSET', LEASES, replica, cjson.encode(lease))
redis.call('PEXPIRE', LEASES, LEASE_MS)
return {FORMAT, secret, now_ms, lease.ends, lease.settled, peers}
""")

# Lists a page of the log of changes. ARGV[5] is the log's epoch (an id that changes when the store is created again),
# and ARGV[6] the position that the caller has reached. Returns nil if Redis no longer lists the caller as alive.
CHANGES = _script("""
local lease = own_lease()
if promised > 0 and not lease then return nil end
local format, secret = format_and_secret()
if format ~= FORMAT then return {format, secret} end

local epoch, head = unpack(redis.call('HMGET', META, 'epoch', 'head'))
head = tonumber(head) or 0
local position, state = tonumber(ARGV[6]), 'listed'
if epoch ~= ARGV[5] or position > head then
    position, state = head, 'lost'
elseif position < head and position < head - redis.call('LLEN', LOG) then
    position, state = head, 'missed'
elseif position < head then
    local seen, last = {}, math.min(position + PAGE_KEYS, head)
    for _, change in ipairs(redis.call('LRANGE', LOG, position - head, last - head - 1)) do
        local writer, key = string.match(change, '^(%x+) (.*)$')
        if writer ~= replica and not seen[key] then
            seen[key] = true
            if not add_entry(key) then table.insert(rows, {key, 0, '[]', '', 0, ''}) end
        end
        position = position + 1
        if page_bytes >= PAGE_BYTES then break end
    end
end
local partial = is_partial(lease) and 1 or 0
return {format, secret, epoch, position, head, state, partial, json_list(rows), table.concat(values)}
""")

# This script writes entries. ARGV[5] is the write's serial number, ARGV[6] describes its entries, and their values
# follow. It returns the stored entries whose version made a compare-and-set fail.
_WRITE = """
local format, secret = format_and_secret()
if format ~= FORMAT then return {format, secret} end

-- A write that timed out may still arrive, and must not undo a later one.
local number, entries = tonumber(ARGV[5]), cjson.decode(ARGV[6])
if tonumber(redis.call('GET', LAST_WRITE) or 0) > number then return redis.error_reply('a later write came first') end
for _, entry in ipairs(entries) do
    if entry.upload and redis.call('LLEN', PREFIX .. 'upload:' .. entry.upload.name) ~= entry.upload.count then
        return redis.error_reply('a part of a large value was lost on its way')
    end
end
redis.call('SET', LAST_WRITE, number, 'EX', 120)
local lease = own_lease()
if lease then
    lease.wrote = number
    redis.call('HSET', LEASES, replica, cjson.encode(lease))
end

local function expire(key, expires_at)
    redis.call('PEXPIREAT', key, string.format('%.0f', math.ceil(expires_at * 1000)))
end

local touched, logged = {}, 0
local function put(entry, value, old_tags, old_parts)
    local key, name, expires_at = entry.key, entry_key(entry.key), string.format('%.6f', now + entry.ttl)
    if old_tags and (old_tags ~= entry.tags or entry.ttl <= 0) then
        for _, tag in ipairs(cjson.decode(old_tags)) do
            redis.call('ZREM', tag_key(tag), key)
            touched[tag_key(tag)] = true
        end
    end
    if old_parts then redis.call('UNLINK', PREFIX .. 'parts:' .. old_parts) end
    if old_tags then redis.call('UNLINK', name) end
    if (entry.ttl > 0 and entry.tags or old_tags or '[]') ~= '[]' then
        redis.call('RPUSH', LOG, replica .. ' ' .. key)
        logged = logged + 1
    end
    if entry.ttl <= 0 then return end

    redis.call('HSET', name, 'value', value, 'expires_at', expires_at, 'owner', entry.version, 'tags', entry.tags)
    if entry.upload then
        local parts = PREFIX .. 'parts:' .. entry.upload.name
        redis.call('HSET', name, 'parts', entry.upload.name, 'size', entry.upload.size)
        redis.call('RENAME', PREFIX .. 'upload:' .. entry.upload.name, parts)
        expire(parts, expires_at)
    end
    expire(name, expires_at)
    for _, tag in ipairs(cjson.decode(entry.tags)) do
        redis.call('ZADD', tag_key(tag), expires_at, key)
        touched[tag_key(tag)] = true
    end
end

local function retime(entry, parts)
    local expires_at = string.format('%.6f', now + entry.ttl)
    redis.call('HSET', entry_key(entry.key), 'expires_at', expires_at)
    expire(entry_key(entry.key), expires_at)
    if parts then expire(PREFIX .. 'parts:' .. parts, expires_at) end
end

for i, entry in ipairs(entries) do
    local expires_at, version, tags, parts =
        unpack(redis.call('HMGET', entry_key(entry.key), 'expires_at', 'owner', 'tags', 'parts'))
    if entry.ttl_only then
        if is_live(expires_at) then retime(entry, parts) end
    elseif entry.replaces and is_live(expires_at) and version ~= entry.replaces then
        add_entry(entry.key)
        if entry.upload then redis.call('UNLINK', PREFIX .. 'upload:' .. entry.upload.name) end
    else
        put(entry, ARGV[6 + i], tags, parts)
    end
end

-- Remove the expired keys from each tag's set that changed, and let the set expire when its last key does.
for index in pairs(touched) do
    redis.call('ZREMRANGEBYSCORE', index, '-inf', string.format('%.6f', now))
    local latest = redis.call('ZRANGE', index, -1, -1, 'WITHSCORES')[2]
    if latest then expire(index, latest) end
end
if logged > 0 then
    redis.call('HINCRBY', META, 'head', logged)
    redis.call('LTRIM', LOG, -CHANGES_KEPT, -1)
    redis.call('EXPIRE', LOG, 120)
end
return {format, secret, json_list(rows), table.concat(values)}
"""

WRITE = _script(_WRITE, when_full=False)

# The second try of a small write that Redis had no room for. If the `reserve` key exists, a large upload is in progress
# and is what filled Redis. That upload will fail and be removed, so the small write goes ahead. Otherwise Redis is
# really full: the script sets the `full` key and returns nil.
WRITE_ON_RESERVE = _script(f"""
if redis.call('EXISTS', RESERVE) == 0 then
    redis.call('SET', FULL, 1, 'PX', LEASE_MS)
    return nil
end
{_WRITE}""")

RESERVE = _script(
    f"""
redis.call('SETRANGE', RESERVE, {RESERVE_BYTES}, '.')
redis.call('EXPIRE', RESERVE, UPLOAD_SECONDS)
""",
    when_full=False,
)

# Reads the entries whose keys ARGV[5] lists. Returns how many of the keys fitted in this page, whether a missing entry
# may only be waiting for another replica to write it, and the entries.
READ = _script("""
local done = 0
for _, key in ipairs(cjson.decode(ARGV[5])) do
    add_entry(key)
    done = done + 1
    if page_bytes >= PAGE_BYTES then break end
end
return {done, #rows < done and is_partial(own_lease()) and 1 or 0, json_list(rows), table.concat(values)}
""")

# Lists the keys with the tag ARGV[5], latest expiry first. It skips ARGV[6] keys, and gives at most ARGV[7] (-1: all).
FIND = _script("""
local after = string.format('(%.6f', now)
return json_list(redis.call('ZRANGE', tag_key(ARGV[5]), '+inf', after, 'BYSCORE', 'REV', 'LIMIT', ARGV[6], ARGV[7]))
""")

COUNT = _script("return redis.call('ZCOUNT', tag_key(ARGV[5]), string.format('(%.6f', now), '+inf')")
