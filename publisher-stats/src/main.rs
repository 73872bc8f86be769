use std::process::ExitCode;

fn main() -> ExitCode {
    opgate_bus::main("opgate-publisher-stats", opgate_publisher_stats::serve)
}
