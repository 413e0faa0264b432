// What the server sends. Each part comes whole whenever it changes, and is null when it is gone.

export interface Parts {
  view?: View;
  daemon?: { socket: string; problem: string };
  models?: Model[] | null;
  notices?: { text: string; time: number }[];
  obstacle?: string | null;
  feeds?: { live: boolean; count: number; problem: string };
  groups?: Group[];
  comparison?: { number: number | null; problem: string };
  level?: Level | null;
  colours?: Colours | null;
  flags?: Record<number, string> | null;
  operator?: Operator | null;
  lost?: string | null;
  tensor?: { name: string; seen: Tensor | null } | null;
  report?: Report | { problem: string } | null;
  timeline?: { count: number; step: Step | null } | null;
  matches?: { search: string; found: { title: string; detail: string; to: View }[] } | null;
  sender?: { text: "chat" | "continue" | "embed" | null } | null;
  answer?: Answer | null;
}

export type View = Record<string, string>;
export type Draw = (parts: Parts) => void;
export type Tell = (message: object) => void;
/** NaN and the infinities come as strings. */
export type Figure = number | string;

export interface Model {
  name: string;
  state: string;
  device: string;
  size: string;
  rate: string;
  latency: string;
  requests: number;
  failures: number;
  overflows: number;
}

export interface Group {
  op_name: string;
  op_type: string;
  module: string;
  cause: string;
  message: string;
  count: number;
  last_time: number;
  watch: string;
  reports: { id: string; time: number; request: string }[];
}

export interface Box {
  kind: "fold" | "operator" | "free" | "input" | "outside";
  to: View;
  name: string;
  title: string;
  detail: string;
  task?: string | null;
  x: number;
  y: number;
}

export interface Edge {
  from: number;
  to: number;
  bends: [number, number][] | null;
}

export interface Level {
  fold: string;
  trail: { fold: string; label: string }[];
  boxes: Box[];
  has_floats: boolean;
  edges: Edge[];
}

export interface Shade {
  text: string;
  place: number | null;
}

export interface Colours {
  title: string;
  low: string;
  high: string;
  alarm: string;
  shades: Record<number, Shade>;
}

export interface Link {
  op: string;
  type: string;
}

export interface Operand {
  name: string;
  type: string;
  kind: "stored" | "hidden" | "weight" | "absent";
  links: Link[];
}

export interface Operator extends Link {
  name: string;
  module: string;
  source: string;
  runs: string;
  fused: Link[];
  inputs: Operand[];
  outputs: Operand[];
  errors: string[][];
}

export interface Span {
  axis: number | null;
  start: number;
  size: number;
  block: number;
  count: number;
  tokens?: string[];
}

export interface Cells {
  kind: "map" | "tiles";
  tiles: Span;
  rows: Span;
  columns: Span;
  cells: string;
}

export interface Axis {
  name: string;
  size: number;
  cut: string;
}

export interface Tensor {
  step: string;
  checksum: string;
  type: string;
  recomputed: boolean;
  pass: string;
  stats: string[];
  histogram: [Figure, Figure, number[]] | null;
  series: { step: string; min: Figure; max: Figure; mean: Figure }[];
  kept: boolean;
  picture?: Cells | { kind: "strings"; strings: string[]; count: number };
  axes?: Axis[];
  problem?: string;
}

export interface Report {
  id: string;
  message: string;
  request: string;
  time: number;
  is_of_another_version: boolean;
  commands: string[];
  tensors: { role: string; name: string; type: string; stats: string[] }[];
}

export interface Step {
  id: string;
  number: number;
  earlier: string | null;
  later: string | null;
  time: number;
  request: string;
  position: number;
  tokens: number;
  last_token: string;
}

export interface Answer {
  state: "running" | "done" | "failed";
  summary: string;
  tripped: string[];
  tokens: { text: string; chance: string }[];
}

/** The little that is used of Plotly, which its script puts on the window. */
export interface Plotly {
  react(plot: HTMLElement, traces: object[], layout: object, config: object): Promise<Plot>;
}

export interface Plot extends HTMLElement {
  on(name: "plotly_relayout", listener: (changes: Record<string, unknown>) => void): void;
  on(name: "plotly_click", listener: (click: { points: { customdata: string }[] }) => void): void;
  removeAllListeners(name: string): void;
}
