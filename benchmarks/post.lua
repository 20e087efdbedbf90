-- For wrk: a 1 KiB Pub/Sub push message that carries the time at which it was sent.
local ffi = require("ffi")
ffi.cdef("typedef struct { long s, ns; } moment; int clock_gettime(int clock, moment *now);")
local now, CLOCK_MONOTONIC = ffi.new("moment"), 1

local before = '{"message":{"data":"' .. string.rep("eHh4", 227) .. '","attributes":{"sent":"'
local after = '"},"messageId":"1"},"subscription":"projects/p/subscriptions/s"}'
local headers = { ["Content-Type"] = "application/json", ["Authorization"] = "Bearer bench" }

function request()
  ffi.C.clock_gettime(CLOCK_MONOTONIC, now)
  local sent = string.format("%016.6f", tonumber(now.s) + tonumber(now.ns) / 1e9)
  return wrk.format("POST", nil, headers, before .. sent .. after)
end
