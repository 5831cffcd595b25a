rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: the controller stops after five minutes, and the API after ten
    interval: 1m
    input_series:
      - {series: 'fleethealth_controller_time_seconds', values: 0+60x5 300x4 stale}
      - {series: 'fleethealth_role_active{role="scanner"}', values: 1x10}
      - {series: 'fleethealth_role_active{role="triage"}', values: 1x10}
      - {series: 'fleethealth_role_active{role="controller"}', values: 1x5 0x5}
    alert_rule_test:
      - eval_time: 5m
        alertname: FleethealthAlive
        exp_alerts:
          - exp_labels: {severity: none}
            exp_annotations:
              summary: Fires while the controller commits. Route it to a dead man's switch, which pages when it stops.
      - eval_time: 7m
        alertname: FleethealthAlive
        exp_alerts: []
      - eval_time: 5m
        alertname: FleethealthRoleMissing
        exp_alerts: []
      - eval_time: 9m
        alertname: FleethealthRoleMissing
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: A scanner, triage worker or leading controller is missing. Run `fleethealth doctor`.
      - eval_time: 10m
        alertname: FleethealthUnseen
        exp_alerts: []
      - eval_time: 14m
        alertname: FleethealthUnseen
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: No fleethealth API is being scraped.
  - name: trouble begins after five minutes
    interval: 1m
    input_series:
      - {series: 'fleethealth_role_lag_seconds{role="triage"}', values: 1x5 90x20}
      - {series: 'fleethealth_role_lag_seconds{role="metrics"}', values: 900x25}
      - {series: 'fleethealth_incidents{rule="outage"}', values: 0x5 1x20}
      - {series: 'fleethealth_incidents{rule="link"}', values: 1x25}
      - {series: 'fleethealth_blocked_hosts', values: 0x5 2x20}
      - {series: 'fleethealth_role_records_total{what="dead letters"}', values: 3x5 9x20}
    alert_rule_test:
      - eval_time: 5m
        alertname: FleethealthRoleBehind
        exp_alerts: []
      - eval_time: 9m
        alertname: FleethealthRoleBehind
        exp_alerts:
          - exp_labels: {severity: page, role: triage}
            exp_annotations:
              summary: The role is over a minute behind, and verdicts are going stale. Run `fleethealth doctor`.
      - eval_time: 5m
        alertname: FleethealthOpenIncident
        exp_alerts: []
      - eval_time: 7m
        alertname: FleethealthOpenIncident
        exp_alerts:
          - exp_labels: {severity: page, rule: outage}
            exp_annotations:
              summary: Many hosts have failed together. See the dashboard.
      - eval_time: 15m
        alertname: FleethealthHostsBlocked
        exp_alerts: []
      - eval_time: 17m
        alertname: FleethealthHostsBlocked
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Blamed hosts wait for room or for a person. Run `fleethealth hosts --state cordoned`.
      - eval_time: 5m
        alertname: FleethealthDeadLetters
        exp_alerts: []
      - eval_time: 7m
        alertname: FleethealthDeadLetters
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: Records are being refused. The scanners' logs say why.
  - name: pages that cannot be delivered
    interval: 1m
    input_series:
      - series: fleethealth_undelivered_notices
        values: 0x4 1x10
    alert_rule_test:
      - eval_time: 8m
        alertname: FleethealthPagesUndelivered
        exp_alerts: []
      - eval_time: 11m
        alertname: FleethealthPagesUndelivered
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: The controller cannot deliver its pages or tickets. Its log says why.
