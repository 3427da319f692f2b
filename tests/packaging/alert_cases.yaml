# For `promtool test rules`. Each alert is seen both quiet and firing.
rule_files: [../../deploy/prometheus-alerts.yaml]
evaluation_interval: 1m
tests:
  - name: only a target that was a proxy counts as down
    interval: 1m
    input_series:
      - {series: 'up{job="p", instance="a"}', values: 1 1 0x10}
      - {series: 'mcp_task_proxy_store_up{job="p", instance="a"}', values: 1 1 stale}
      - {series: 'up{job="other", instance="b"}', values: 0x12}
    alert_rule_test:
      - {alertname: McpTaskProxyDown, eval_time: 3m}
      - alertname: McpTaskProxyDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: p, instance: a}
            exp_annotations: {summary: "a does not answer. Another replica, or a restart, takes over its tasks."}

  - name: one replica's troubles
    interval: 1m
    input_series:
      - {series: 'mcp_task_proxy_store_up{instance="a"}', values: 1 0 1 0x10}
      - {series: 'mcp_task_proxy_audit_file_up{instance="a"}', values: 1 0 1 0x10}
      - {series: 'mcp_task_proxy_audit_lines_lost_total{instance="a"}', values: 0x8 3x5}
      - {series: 'mcp_task_proxy_held_calls{instance="a"}', values: 80x3 81x10}
      - {series: 'mcp_task_proxy_max_held_calls{instance="a"}', values: 100x14}
    alert_rule_test:
      - {alertname: McpTaskProxyStoreDown, eval_time: 1m}
      - {alertname: McpTaskProxyAuditFileDown, eval_time: 1m}
      - {alertname: McpTaskProxyAuditLinesLost, eval_time: 8m}
      - {alertname: McpTaskProxyNearlyFull, eval_time: 8m}
      - alertname: McpTaskProxyStoreDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a cannot write to its store. Do not restart it: it has the only copy of new calls."}
      - alertname: McpTaskProxyAuditFileDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a cannot write its audit file. Do not restart it: the lines wait in its memory."}
      - alertname: McpTaskProxyAuditLinesLost
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: The audit file of a has a gap.}
      - alertname: McpTaskProxyNearlyFull
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a holds over 80% of max_held_calls. Raise it, or add replicas."}

  - name: a single unknown or expired call is enough
    interval: 1m
    input_series:
      - {series: 'mcp_task_proxy_calls_total{upstream="lab", outcome="failed"}', values: 0+1x30}
      - {series: 'mcp_task_proxy_calls_total{upstream="lab", outcome="vanished"}', values: 0x4 1x25}
      - {series: 'mcp_task_proxy_expired_undelivered_total{upstream="lab"}', values: 0x4 1x25}
    alert_rule_test:
      - {alertname: McpTaskProxyOutcomeUnknown, eval_time: 4m}
      - {alertname: McpTaskProxyResultExpired, eval_time: 25m}
      - alertname: McpTaskProxyOutcomeUnknown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, upstream: lab}
            exp_annotations: {summary: "A call to lab may or may not have run. Find it with `calls list`, and check its effects."}
      - alertname: McpTaskProxyResultExpired
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, upstream: lab}
            exp_annotations: {summary: A call to lab expired undelivered. A repeat of it will run again.}

  - name: a call that a restart interrupted is known to the new process from its first scrape
    interval: 1m
    input_series:
      - {series: 'mcp_task_proxy_unknown_outcomes{upstream="lab", instance="old"}', values: 2x150 stale}
      - {series: 'mcp_task_proxy_unknown_outcomes{upstream="lab", instance="new"}', values: _x152 3x200}
      - {series: 'mcp_task_proxy_calls_total{upstream="lab", instance="new", outcome="unknown"}', values: _x152 1x200}
      - {series: 'mcp_task_proxy_unknown_outcomes{upstream="back after hours", instance="new"}', values: _x152 1x200}
      - {series: 'mcp_task_proxy_unknown_outcomes{upstream="clean", instance="new"}', values: _x152 0x200}
    alert_rule_test:
      - {alertname: McpTaskProxyOutcomeUnknown, eval_time: 150m}
      - alertname: McpTaskProxyOutcomeUnknown
        eval_time: 153m
        exp_alerts:
          - exp_labels: {severity: warning, upstream: lab}
            exp_annotations: {summary: "A call to lab may or may not have run. Find it with `calls list`, and check its effects."}
          - exp_labels: {severity: warning, upstream: back after hours}
            exp_annotations:
              summary: A call to back after hours may or may not have run. Find it with `calls list`, and check its effects.
      - {alertname: McpTaskProxyOutcomeUnknown, eval_time: 280m}

  - name: an upstream is down if any replica keeps failing to reach it, and not while nothing is known
    interval: 1m
    input_series:
      - {series: 'mcp_task_proxy_upstream_up{upstream="lab", instance="a"}', values: 1 0 1 0x10}
      - {series: 'mcp_task_proxy_upstream_up{upstream="lab", instance="b"}', values: NaN NaN NaN NaN NaN 1x8}
      - {series: 'mcp_task_proxy_upstream_up{upstream="other", instance="b"}', values: NaN NaN NaN NaN NaN NaN NaN}
      - {series: 'mcp_task_proxy_oldest_running_seconds{upstream="lab", instance="a"}', values: 3420+60x10}
    alert_rule_test:
      - {alertname: McpTaskProxyUpstreamDown, eval_time: 4m}
      - {alertname: McpTaskProxyCallRunsLong, eval_time: 3m}
      - alertname: McpTaskProxyUpstreamDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, upstream: lab}
            exp_annotations: {summary: "The upstream lab does not answer. Run `check`, and see `calls list` for what it was doing."}
      - alertname: McpTaskProxyCallRunsLong
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, upstream: lab}
            exp_annotations: {summary: A call to lab has been running for over an hour. Find it with `calls list`.}

  - name: a waiting call is one alert, also when another replica begins to count it
    interval: 1m
    input_series:
      - {series: 'mcp_task_proxy_locks_awaiting_operator{upstream="lab", instance="a"}', values: 1x2 stale}
      - {series: 'mcp_task_proxy_locks_awaiting_operator{upstream="lab", instance="b"}', values: 0x2 1x10}
      - {series: 'mcp_task_proxy_oldest_undelivered_seconds{upstream="lab", instance="a"}', values: 0+60x2 stale}
      - {series: 'mcp_task_proxy_oldest_undelivered_seconds{upstream="lab", instance="b"}', values: 0x2 180+60x10}
    alert_rule_test:
      - {alertname: McpTaskProxyLockAwaitsOperator, eval_time: 4m}
      - {alertname: McpTaskProxyResultUndelivered, eval_time: 10m}
      - alertname: McpTaskProxyLockAwaitsOperator
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, upstream: lab}
            exp_annotations: {summary: "Locks on lab that wait for `calls release`: 1. Check the hardware first."}
      - alertname: McpTaskProxyResultUndelivered
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, upstream: lab}
            exp_annotations: {summary: "A result from lab has waited over 10 minutes for its client. `calls show` prints it."}

  - name: a steady rate counts, and a burst does not
    interval: 1m
    input_series:
      - {series: 'mcp_task_proxy_upstream_errors_total{upstream="lab", kind="not_sent"}', values: 0+1x40}
      - {series: 'mcp_task_proxy_upstream_errors_total{upstream="other", kind="challenged"}', values: 0+1x40}
      - {series: 'mcp_task_proxy_refusals_total{upstream="lab"}', values: 0+1x40}
      - {series: 'mcp_task_proxy_refusals_total{upstream="other"}', values: 0 50x40}
      - {series: 'mcp_task_proxy_cuts_total{upstream="lab"}', values: 0+1x40}
      - {series: 'mcp_task_proxy_cuts_total{upstream="other"}', values: 0 50x40}
    alert_rule_test:
      - alertname: McpTaskProxyUpstreamFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, upstream: lab}
            exp_annotations: {summary: "Requests to lab keep failing. Run `check`."}
      - alertname: McpTaskProxyCallsRefused
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: info, upstream: lab}
            exp_annotations: {summary: Calls to lab keep being refused. The log and the audit file say why.}
      - alertname: McpTaskProxyResponsesCut
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: info, upstream: lab}
            exp_annotations: {summary: "Responses for lab keep being cut. If a gateway caps them, set max_stream_seconds."}
