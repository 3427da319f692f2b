# Alert rules for Prometheus: name this file under `rule_files`, and scrape each replica's /metrics.
# Replicas that share a store should share a `job`.
groups:
  - name: mcp-task-proxy
    rules:
      - alert: McpTaskProxyDown
        expr: up == 0 and on (job, instance) last_over_time(mcp_task_proxy_store_up[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Another replica, or a restart, takes over its tasks."

      - alert: McpTaskProxyStoreDown
        expr: mcp_task_proxy_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to its store. Do not restart it: it has the only copy of new calls."

      - alert: McpTaskProxyUpstreamDown
        expr: min by (job, upstream) (mcp_task_proxy_upstream_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The upstream {{ $labels.upstream }} does not answer. Run `check`, and see `calls list` for what it was doing."

      - alert: McpTaskProxyAuditFileDown
        expr: mcp_task_proxy_audit_file_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its audit file. Do not restart it: the lines wait in its memory."

      - alert: McpTaskProxyAuditLinesLost
        expr: increase(mcp_task_proxy_audit_lines_lost_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The audit file of {{ $labels.instance }} has a gap."

      - alert: McpTaskProxyOutcomeUnknown
        # The gauge counts stored calls, which stay for a week, so it is compared with its value of an hour ago, or with
        # 0 if no proxy ran then. Unlike the counter, it shows the calls that a restart interrupted.
        expr: >
          max by (job, upstream) (mcp_task_proxy_unknown_outcomes) > (
            min by (job, upstream) (min_over_time(mcp_task_proxy_unknown_outcomes[1h] offset 1h))
            or 0 * max by (job, upstream) (mcp_task_proxy_unknown_outcomes)
          )
          or sum by (job, upstream) (increase(mcp_task_proxy_calls_total{outcome=~"unknown|vanished"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A call to {{ $labels.upstream }} may or may not have run. Find it with `calls list`, and check its effects."

      - alert: McpTaskProxyLockAwaitsOperator
        expr: sum by (job, upstream) (mcp_task_proxy_locks_awaiting_operator) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Locks on {{ $labels.upstream }} that wait for `calls release`: {{ $value }}. Check the hardware first."

      - alert: McpTaskProxyCallRunsLong
        # Set this above the duration of your slowest tool.
        expr: max by (job, upstream) (mcp_task_proxy_oldest_running_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: "A call to {{ $labels.upstream }} has been running for over an hour. Find it with `calls list`."

      - alert: McpTaskProxyResultUndelivered
        expr: max by (job, upstream) (mcp_task_proxy_oldest_undelivered_seconds) > 600
        labels: {severity: warning}
        annotations:
          summary: "A result from {{ $labels.upstream }} has waited over 10 minutes for its client. `calls show` prints it."

      - alert: McpTaskProxyResultExpired
        expr: sum by (job, upstream) (increase(mcp_task_proxy_expired_undelivered_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A call to {{ $labels.upstream }} expired undelivered. A repeat of it will run again."

      - alert: McpTaskProxyNearlyFull
        expr: mcp_task_proxy_held_calls > 0.8 * mcp_task_proxy_max_held_calls
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds over 80% of max_held_calls. Raise it, or add replicas."

      - alert: McpTaskProxyUpstreamFailing
        # A challenge is how a client learns to renew its token.
        expr: sum by (job, upstream) (rate(mcp_task_proxy_upstream_errors_total{kind!="challenged"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.upstream }} keep failing. Run `check`."

      - alert: McpTaskProxyCallsRefused
        expr: sum by (job, upstream) (rate(mcp_task_proxy_refusals_total[5m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Calls to {{ $labels.upstream }} keep being refused. The log and the audit file say why."

      - alert: McpTaskProxyResponsesCut
        expr: sum by (job, upstream) (rate(mcp_task_proxy_cuts_total[5m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Responses for {{ $labels.upstream }} keep being cut. If a gateway caps them, set max_stream_seconds."
