//! Draws the screens of `top`.

use jiff::tz::TimeZone;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{
    Block, Borders, Cell, List, ListState, Paragraph, RenderDirection, Sparkline, Table,
    TableState, Wrap,
};

use super::sandbox_list::{HEADING, SandboxList, SandboxRow};
use super::{Selection, Tab};
use crate::event::{Event, Severity, Status, Time, name_of};
use crate::model::Call;
use crate::trail::TrailState;
use crate::view::describe::describe_line;
use crate::view::text::{cell, clip, count, duration, escape, milliseconds, number};

const FINDINGS_COLUMN: usize = 7;
const LOST_COLUMN: usize = 8;
const LINE_WIDTH: usize = 400;

pub fn screen(frame: &mut Frame, board: &SandboxList, selection: &Selection) {
    let [title, body, help] = Layout::vertical([
        Constraint::Length(2),
        Constraint::Fill(1),
        Constraint::Length(1),
    ])
    .areas(frame.area());
    let mut heading = vec![totals(board)];
    heading.extend(
        board
            .unreadable
            .last()
            .map(|message| Line::raw(escape(message)).red()),
    );
    frame.render_widget(Paragraph::new(heading), title);
    let keys = match (
        board.rows.get(selection.index(board)),
        selection.tab,
        &selection.page,
    ) {
        (None, ..) => {
            frame.render_widget(
                Paragraph::new(escape(&board.catalog.no_trails_message()))
                    .wrap(Wrap { trim: true }),
                body,
            );
            ""
        }
        (_, _, Some((lines, scroll))) => {
            let lines: Vec<_> = lines
                .iter()
                .skip((*scroll).into())
                .take(body.height.into())
                .map(Line::raw)
                .collect();
            frame.render_widget(Paragraph::new(lines).wrap(Wrap { trim: false }), body);
            "↑↓ scroll   esc back   "
        }
        (Some(row), Some(tab), _) => {
            one_sandbox(frame, body, row, tab, selection);
            "↑↓ choose   enter open   tab next list   esc back   "
        }
        (Some(row), ..) => {
            all_sandboxes(frame, body, board, row, selection.index(board));
            "↑↓ choose   enter open   "
        }
    };
    frame.render_widget(format!("{keys}q quit").dim(), help);
}

fn totals(board: &SandboxList) -> Line<'static> {
    let sum = |of: fn(&SandboxRow) -> u64| board.rows.iter().map(of).fold(0, u64::saturating_add);
    let figures = [
        format!("{} running", board.running()),
        format!("{} events/s", number(sum(SandboxRow::rate))),
        count(sum(|row| row.open_calls().count() as u64), "open call"),
        count(sum(|row| row.findings.len() as u64), "finding"),
        format!("{} lost", number(sum(|row| row.lost))),
    ];
    Line::from(vec![
        "sandtrail".bold(),
        format!("   {}", figures.join(" · ")).into(),
    ])
}

fn all_sandboxes(
    frame: &mut Frame,
    area: Rect,
    board: &SandboxList,
    selected: &SandboxRow,
    index: usize,
) {
    let height = (board.rows.len() + 2).min(usize::from(area.height / 2).max(3)) as u16;
    let calls_height = (selected.open_calls().count().clamp(1, 8) + 2) as u16;
    let parts = [
        Constraint::Length(height),
        Constraint::Length(4),
        Constraint::Length(calls_height),
        Constraint::Fill(1),
    ];
    let [list, chart, calls, findings] = Layout::vertical(parts).areas(area);

    sandbox_table(frame, list, board, index);
    rate_chart(frame, chart, selected);
    let or_none = |lines: Vec<Line<'static>>| {
        Paragraph::new(if lines.is_empty() {
            vec!["none".dim().into()]
        } else {
            lines
        })
    };
    let open = selected
        .open_calls()
        .map(|call| call_line(call, selected.state));
    frame.render_widget(
        or_none(open.collect()).block(titled("open calls".into())),
        calls,
    );
    let latest = selected
        .findings
        .iter()
        .rev()
        .take(findings.height.into())
        .map(finding_line);
    frame.render_widget(
        or_none(latest.collect()).block(titled("findings".into())),
        findings,
    );
}

fn sandbox_table(frame: &mut Frame, area: Rect, board: &SandboxList, index: usize) {
    let cells: Vec<_> = board
        .rows
        .iter()
        .map(|row| row.cells().map(|text| clip(&escape(&text), 32)))
        .collect();
    let width = |column: usize| {
        cells
            .iter()
            .map(|row| Span::raw(&row[column]).width())
            .fold(HEADING[column].len(), usize::max) as u16
    };
    let widths = (0..HEADING.len()).map(|at| {
        if at == 0 || at == FINDINGS_COLUMN {
            Constraint::Max(width(at))
        } else {
            Constraint::Length(width(at))
        }
    });
    let line = |(row, cells): (&SandboxRow, &[String; HEADING.len()])| {
        let highest = row
            .severity_counts()
            .into_iter()
            .find(|(_, count)| *count > 0)
            .map(|(severity, _)| severity_style(severity));
        let cell = |(column, text): (usize, &String)| match column {
            FINDINGS_COLUMN => Cell::new(text.clone()).style(highest.unwrap_or_default()),
            LOST_COLUMN if row.lost > 0 => Cell::new(text.clone()).style(Color::Red),
            _ if row.state != TrailState::Running => Cell::new(text.clone()).dim(),
            _ => Cell::new(text.clone()),
        };
        ratatui::widgets::Row::new(cells.iter().enumerate().map(cell))
    };
    let table = Table::new(board.rows.iter().zip(&cells).map(line), widths)
        .header(ratatui::widgets::Row::new(HEADING).bold());
    let table = table
        .column_spacing(2)
        .highlight_symbol("› ")
        .row_highlight_style(Style::new().bold());
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(index));
}

fn rate_chart(frame: &mut Frame, area: Rect, row: &SandboxRow) {
    let peak = row
        .rates
        .iter()
        .take(area.width.into())
        .max()
        .copied()
        .unwrap_or(0);
    let title = format!(
        "{}: events a second, up to {}",
        escape(&row.reader.header.sandbox.name),
        number(peak)
    );
    let rates = Sparkline::default()
        .data(Vec::from(row.rates.clone()))
        .direction(RenderDirection::RightToLeft);
    frame.render_widget(rates.style(Color::Cyan).block(titled(title)), area);
}

fn one_sandbox(frame: &mut Frame, area: Rect, row: &SandboxRow, tab: Tab, selection: &Selection) {
    let mut title = vec![format!("{}  ", escape(&row.reader.header.sandbox.name)).bold()];
    for (it, name) in [
        (Tab::Calls, " calls "),
        (Tab::Findings, " findings "),
        (Tab::Events, " events "),
    ] {
        title.push(if it == tab {
            name.reversed()
        } else {
            name.dim()
        });
    }
    let lines: Vec<_> = match tab {
        Tab::Calls => row
            .calls
            .as_slice()
            .iter()
            .rev()
            .map(|call| call_line(call, row.state))
            .collect(),
        Tab::Findings => row.findings.iter().rev().map(finding_line).collect(),
        Tab::Events => selection.events.iter().rev().map(event_line).collect(),
    };
    let [top, rest] = Layout::vertical([Constraint::Length(2), Constraint::Fill(1)]).areas(area);
    frame.render_widget(Line::from(title), top);
    frame.render_widget(if lines.is_empty() { "  none" } else { "" }.dim(), rest);
    let mut state = ListState::default()
        .with_selected(selection.selected(row).map(|item| lines.len() - 1 - item));
    frame.render_stateful_widget(
        List::new(lines)
            .highlight_symbol("› ")
            .highlight_style(Style::new().bold()),
        rest,
        &mut state,
    );
}

fn titled(title: String) -> Block<'static> {
    Block::new()
        .borders(Borders::TOP)
        .border_style(Style::new().dim())
        .title(Span::styled(title + " ", Style::reset()))
}

fn severity_style(severity: Severity) -> Style {
    match severity {
        Severity::Low => Style::new(),
        Severity::Medium => Style::new().yellow(),
        Severity::High => Style::new().red(),
    }
}

fn clock(time: Time) -> Span<'static> {
    TimeZone::system()
        .to_datetime(time.timestamp())
        .strftime("%T ")
        .to_string()
        .dim()
}

fn call_line(call: &Call, state: TrailState) -> Line<'static> {
    let status = match call.status {
        None if state != TrailState::Running => Some(Status::Lost),
        status => status,
    };
    let outcome = match status {
        None => cell(
            &format!("for {}", duration(Time::now().since(call.time))),
            15,
        )
        .green(),
        Some(Status::Ok) => cell(&call.duration_ms.map_or("ok".into(), milliseconds), 15).dim(),
        Some(status) => cell(&name_of(&status), 15).red(),
    };
    let main_argument = escape(crate::event::text::head(&call.main_argument(), LINE_WIDTH));
    Line::from(vec![
        clock(call.time),
        outcome,
        cell(&escape(&call.tool), 16).cyan(),
        format!(" {main_argument}").into(),
    ])
}

fn finding_line(event: &Event) -> Line<'static> {
    let Some(finding) = &event.detail().finding else {
        return Line::default();
    };
    let severity = Span::styled(
        cell(&name_of(&finding.severity), 7),
        severity_style(finding.severity),
    );
    Line::from(vec![
        clock(event.time),
        severity,
        cell(&escape(&finding.rule), 23).into(),
        clip(&escape(&finding.summary), LINE_WIDTH).into(),
    ])
}

fn event_line(event: &Event) -> Line<'static> {
    let tool = event.tool_name();
    let [tool, program] = [
        tool.map(|it| &**it),
        event.process.as_ref().and_then(|it| it.name()),
    ]
    .map(|it| cell(&escape(it.unwrap_or_default()), 12) + " ");
    Line::from(vec![
        clock(event.time),
        tool.cyan(),
        program.into(),
        clip(&describe_line(event), LINE_WIDTH).into(),
    ])
}
