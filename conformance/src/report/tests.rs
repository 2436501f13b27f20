//! Every form of the report, drawn from findings in which any text may be hostile.

use pulldown_cmark::{Event, Options, Parser, Tag};

use super::*;
use crate::Promise;

const HOSTILE: &str = " <script>alert(1)</script>\"><img src=x> | [a](http://b) ![c](d) *e* __f__ \
    `g` ~~h~~ &lt; \n````\n# i\n- j\r\u{1b}[2J\u{7}\u{9b}\u{202e}\u{2028} '$(k)' 漢字";

/// `rabbit` passes, `sqs` fails on an emulator and `kafka` is absent. Every text ends in `tail`.
pub(crate) fn sample(tail: &str) -> Report {
    use Verdict::*;
    let text = |text: &str| format!("{text}{tail}");
    let mut findings = Findings { stores: vec![text("SQLite 3")], ..Findings::default() };
    let broker = |name, server| BrokerFindings {
        name: text(name),
        server: text(server),
        launcher: Some(Launcher::Script),
        ..Default::default()
    };
    findings.brokers = vec![
        BrokerFindings {
            largest_body_bytes: Some(1 << 20),
            longest_delay_ms: Some(3000),
            publish_rate: Some(12_345.6),
            drain_rate: Some(9000.0),
            latency_ms: vec![0.0, 2.5, 40.0],
            redelivery_ms: vec![1500.0],
            delay_lateness_ms: vec![(1000.0, -20.0), (3000.0, 35.0)],
            ..broker("rabbit", "RabbitMQ 4.2.5")
        },
        BrokerFindings {
            emulator: true,
            retention_seconds: Some(14 * 86_400),
            ..broker("sqs", "ElasticMQ 1.7.1")
        },
        BrokerFindings {
            name: text("kafka"),
            not_run: Some(text("run scripts/brokers up")),
            ..Default::default()
        },
    ];
    for (name, promise, verdicts) in [
        ("order/retry", Promise::Order, [Emulated, Failed]),
        ("order/restart", Promise::Order, [NotRun, Native]),
        ("delay/short", Promise::Delay, [Native, Unsupported]),
        ("size/largest", Promise::Size, [Native, Native]),
        ("stall/restart", Promise::Recovery, [NotRun, NotRun]),
    ] {
        let (group, action, expects) = (text(&name[..4]), text("do it"), text("it holds"));
        findings.scenarios.push(ScenarioInfo {
            name: text(name),
            group,
            action,
            expects,
            promises: vec![promise],
        });
        findings.results.extend(["rabbit", "sqs"].into_iter().zip(verdicts).map(|(broker, verdict)| Cell {
            broker: text(broker),
            scenario: text(name),
            verdict,
            how: text("the reason"),
            lost: 0,
            duplicated: 0,
            reordered: (verdict == Failed).into(),
            bare: Some(text("it overtook")),
            stores: vec![text("sqlite")],
            evidence: vec![text("A2 applied before A1")],
            seconds: 1.0,
        }));
    }
    Report { only: tail.into(), postgres: Some(text("at a URL")), ..findings.into() }
}

fn weighed(tail: &str) -> Report {
    let mut report = sample(tail);
    report.weigh(&["order".parse().unwrap(), "delay=1h".parse().unwrap()]);
    report
}

fn assert_cannot_steer(text: &str) {
    let steers = |c: char| c != '\n' && c.is_control() || matches!(c, '\u{202e}' | '\u{2028}');
    assert!(!text.contains(steers), "{text:?}");
}

#[test]
fn every_form_names_the_servers_and_tells_a_failure() {
    let report = Report { debug_build: true, ..weighed("") };
    for form in [report.terminal(), markdown::render(&report), html::render(&report)] {
        for wanted in [
            "RabbitMQ 4.2.5, from scripts/brokers",
            "ElasticMQ 1.7.1 (emulator), from scripts/brokers",
            "not run: run scripts/brokers up",
            "A2 applied before A1",
            "0 lost, 0 duplicated, 1 reordered",
            "onceq conformance --broker sqs --only order/retry",
            "On 2 brokers: 5 passed, 1 failed, 1 n/a, 3 not run.",
            "yes (by hops, not measured)",
            "12,346",
            "Measured with a debug build",
        ] {
            assert!(form.contains(wanted), "{wanted:?} is not in {form}");
        }
    }
    assert!(!html::render(&Report { debug_build: false, ..report }).contains("debug build"));
}

#[test]
fn the_bare_broker_decides_how_a_promise_is_kept_and_any_failure_breaks_it() {
    use Verdict::*;
    let sum = |cells: [(Verdict, bool); 2]| {
        let cell = sample("").findings.results.remove(0);
        let name = |bare| if bare { "broker/order" } else { "order/retry" }.into();
        let cells = cells.map(|(verdict, bare)| Cell { verdict, scenario: name(bare), ..cell.clone() });
        Tally(cells.iter().collect()).verdict()
    };
    assert_eq!(sum([(Native, true), (Emulated, false)]), Native);
    assert_eq!(sum([(Native, false), (Emulated, false)]), Emulated);
    assert_eq!(sum([(Native, true), (Failed, false)]), Failed);
    assert_eq!(sum([(Unsupported, false), (NotRun, false)]), NotRun);
}

#[test]
fn the_terminal_gets_plain_text_in_100_columns() {
    for tail in [HOSTILE, &"x".repeat(500)] {
        let text = weighed(tail).terminal();
        assert_cannot_steer(&text);
        for line in text.lines().filter(|line| !line.starts_with("  Repeat: ")) {
            assert!(textwrap::core::display_width(line) <= 100, "{line}");
        }
    }
}

#[test]
fn hostile_text_adds_no_markup_to_html() {
    let shape = |tail| html::render(&weighed(tail)).replace(|c| !"<>\"".contains(c), "");
    assert_eq!(shape(HOSTILE), shape("-"));
    let page = html::render(&weighed(HOSTILE));
    assert_cannot_steer(&page);
    assert!(page.contains("&lt;script&gt;alert(1)") && !page.contains("<script") && !page.contains("NaN"));
    assert_eq!(page.matches("<figure").count(), 4);
}

#[test]
fn hostile_text_adds_no_markup_to_markdown() {
    for render in [markdown::render, markdown::guide] {
        let parse = |tail| {
            let page = render(&weighed(tail));
            assert_cannot_steer(&page);
            let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_MATH;
            let events: Vec<_> = Parser::new_ext(&page, options).map(Event::into_static).collect();
            events.into_iter().partition::<Vec<_>, _>(|event| matches!(event, Event::Text(_)))
        };
        let ((text, shape), (_, harmless)) = (parse(HOSTILE), parse("-"));
        assert_eq!(shape, harmless);
        assert!(shape.iter().any(|event| matches!(event, Event::Start(Tag::Table(_)))));
        let text: String =
            text.iter().map(|it| if let Event::Text(text) = it { text.as_ref() } else { "" }).collect();
        assert!(text.contains(&text::plain(&format!("RabbitMQ 4.2.5{HOSTILE}"))), "{text}");
    }
}

#[test]
fn a_shell_reads_the_repeating_command_word_for_word() {
    let mut report = sample(" '$(echo no)' `echo no` ; *");
    let url = "amqp://me:***@host?a=b&c=d";
    report.findings.full = true;
    let cell = report.failures().next().unwrap().clone();
    report.urls.insert(cell.broker.clone(), url.into());
    let script = format!("onceq() {{ printf '%s\\n' \"$@\"; }}; {}", report.repeat(&cell));
    let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
    let words = String::from_utf8(output.stdout).unwrap();
    assert_eq!(
        words.lines().collect::<Vec<_>>(),
        ["conformance", "--broker", url, "--only", &cell.scenario, "--full"]
    );
}

#[test]
fn the_json_reads_back_as_findings_and_as_the_same_report() {
    let (report, folder) = (weighed(HOSTILE), tempfile::tempdir().unwrap());
    report.write(folder.path()).unwrap();
    let json = fs::read_to_string(folder.path().join("report.json")).unwrap();
    assert_eq!(serde_json::from_str::<Findings>(&json).unwrap().results.len(), 10);
    assert_eq!(html::render(&serde_json::from_str(&json).unwrap()), html::render(&report));
}

#[test]
fn a_run_that_found_nothing_still_has_reports() {
    let report = Report::from(Findings::default());
    for form in [report.terminal(), report.guide(), markdown::render(&report), html::render(&report)] {
        assert!(form.contains("On 0 brokers: 0 passed, 0 failed."), "{form}");
    }
}

#[test]
fn figures_are_rounded_for_reading() {
    let times = [0.0, 0.126, 2.0, 99.6, -20.0, 1500.0, 10_000.0].map(text::millis);
    assert_eq!(times, ["0 ms", "0.13 ms", "2 ms", "100 ms", "-20 ms", "1.5 s", "10 s"]);
    assert_eq!([0.0, 999.0, 1_234_567.0].map(text::grouped), ["0", "999", "1,234,567"]);
    assert_eq!(
        [0.0, 0.5, 1.0].map(|share| text::quantile(&[3.0, 1.0, 2.0], share)),
        [1.0, 2.0, 3.0].map(Some)
    );
}
