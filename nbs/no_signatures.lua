-- For each exported function, nbdev adds a rule, a heading, a signature and the docstring. The source is on the same
-- page and says the same, so keep only the anchor that links lead to.
local function letters(text)
  return (text:gsub("%A", ""))
end

function Pandoc(document)
  local code, kept, rule = "", pandoc.Blocks({}), nil
  document:walk({ CodeBlock = function(block) code = code .. letters(block.text) end })
  for place, block in ipairs(document.blocks) do
    rule = block.t == "HorizontalRule" and place or rule
    local is_summary = block.t == "Para" and block.content[1].t == "Emph"
    local is_docstring = block.t == "Para" and code:find(letters(pandoc.utils.stringify(block)), 1, true)
    if rule and place == rule + 1 then
      kept:insert(pandoc.Div({}, { id = block.identifier }))
    elseif not (rule and (place <= rule + 2 or is_summary or is_docstring)) then
      rule = nil
      kept:insert(block)
    end
  end
  document.blocks = kept
  return document
end
