// The filter of the trials table. Included in report.html.
const getCellValue = cell => "value" in cell.dataset ? Number(cell.dataset.value) : cell.textContent;
const normalizeText = text => text.toLowerCase().replaceAll(", ", ",");  // so that [1,2] equals [1, 2]

function parseComparison(columnIndex, name, operator, operand) {
  if (!operand) throw new SyntaxError(`"${name}${operator}" needs a value.`);
  const number = Number(operand);
  if (/[<>]/.test(operator)) {
    if (Number.isNaN(number)) throw new SyntaxError(`"${name}${operator}" needs a number, but got "${operand}".`);
    return row => {
      const difference = row.cells[columnIndex].dataset.value - number;
      return difference === 0 ? operator.endsWith("=") : operator[0] === "<" ? difference < 0 : difference > 0;
    };
  }
  return row => {
    const cell = row.cells[columnIndex], text = normalizeText(cell.textContent);
    const texts = name === "state" ? text.split(",") : [text];  // as in "complete, baseline"
    return (getCellValue(cell) === number || texts.includes(normalizeText(operand))) !== (operator === "!=");
  };
}

// Returns a predicate for each term: a comparison such as `best epoch>20`, or a substring of any cell.
function parseFilter(text, columnNames) {
  const operand = String.raw`"[^"]*"|'[^']*'|\[[^=<>]*\]|[^\s,]*`, unquote = text => text.replace(/^(["'])(.*)\1$/, "$2");
  const comparisonPattern = new RegExp(String.raw`^\s*([<>!=]=|[<>=])\s*(${operand})`);
  const predicates = [];
  while (text = text.replace(/^(?:[\s,]|and\s|&&)+/i, "")) {
    const isCompared = name => comparisonPattern.test(text.slice(name.length));
    const name = columnNames.find(name => text.startsWith(name) && isCompared(name))
      ?? columnNames.find(name => text.toLowerCase().startsWith(name.toLowerCase()) && isCompared(name));
    if (name !== undefined) {
      const [match, operator, value] = text.slice(name.length).match(comparisonPattern);
      if (/^,[^\s<>=]+(\s|$)(?!\s*[<>!=])/.test(text.slice(name.length + match.length))) {
        throw new SyntaxError(`"${name}${operator}" takes one value. Quote the value, or put a space after the comma.`);
      }
      if (/^[^"']*[<>=]/.test(value)) throw new SyntaxError(`Cannot parse "${name}${match}". Quote the value, or separate the comparisons.`);
      predicates.push(parseComparison(columnNames.indexOf(name), name, operator, unquote(value)));
      text = text.slice(name.length + match.length);
      continue;
    }
    const [word] = text.match(operand), substring = unquote(word).toLowerCase();
    text = text.slice(word.length);
    if (/^(or|not|\|\|)$/i.test(word)) throw new SyntaxError(`"${word}" is not supported. A row must match every term; != excludes a value.`);
    if (/^[^"']*[<>=]/.test(word) || comparisonPattern.test(text)) {
      throw new SyntaxError(`There is no column "${word.split(/[<>!=]/)[0]}". Choose from: ${columnNames.join(", ")}.`);
    }
    predicates.push(row => [...row.cells].some(cell => cell.textContent.toLowerCase().includes(substring)));
  }
  return predicates;
}

function applyFilter() {
  const table = document.getElementById("trials"), status = document.getElementById("filter-status");
  const rows = [...table.tBodies[0].rows];
  let predicates = [], message = "";
  try {
    predicates = parseFilter(document.getElementById("filter").value, [...table.tHead.rows[0].cells].map(cell => cell.textContent));
  } catch (error) {
    message = `The filter is not applied. ${error.message}`;
  }
  for (const row of rows) row.hidden = !predicates.every(predicate => predicate(row));
  status.textContent = message || `${rows.filter(row => !row.hidden).length} of ${rows.length} trials`;
  status.classList.toggle("invalid", Boolean(message));
}
